from relayish import cache


def test_show_and_clear(relayish, tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RELAYISH_CACHE_LIMIT", "1M")
    assert "0 entries, 0 bytes of at most 1.0 MB" in relayish("cache").out
    for number in range(2):
        cache.write(cache.name("artefact", number), bytes(996))
    heading, kinds = relayish("cache").out.splitlines()
    assert "2 entries, 2.0 kB" in heading and kinds.split() == ["artefact", "2", "2.0", "kB"]
    assert "removed 2 entries" in relayish("cache", "clear").out and not cache.entries()


def test_a_limit_that_is_no_number_is_reported(relayish, monkeypatch):
    monkeypatch.setenv("RELAYISH_CACHE_LIMIT", "plenty")
    done = relayish("cache")
    assert done.status and "RELAYISH_CACHE_LIMIT must be a number" in done.err
