// Times Silero VAD in Node, as m.wasm and in onnxruntime-web, in turn. For measure.py.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { load } from "./m.mjs";

const ort = createRequire(`${process.cwd()}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const [model, session] = [await load(), await ort.InferenceSession.create(readFileSync(process.argv[2]))];
const frame = Float32Array.from({ length: 576 }, (_, at) => 0.1 * Math.sin(at * at)), state = new Float32Array(256);
const feeds = {
  input: new ort.Tensor(frame, [1, 576]),
  state: new ort.Tensor(state, [2, 1, 128]),
  sr: new ort.Tensor(BigInt64Array.of(16000n), []),
};
const engines = [() => model.run(frame, state, 16000)[0], async () => (await session.run(feeds)).output];
const [ours, theirs] = [engines[0]().data[0], (await engines[1]()).data[0]];
if (!(Math.abs(ours - theirs) < 1e-4)) throw new Error(`the results differ: ${ours} and ${theirs}`);
const seconds = [[], []];
for (let round = 0; round < 41; round++) {
  for (const [at, engine] of engines.entries()) {
    const start = performance.now();
    for (let call = 0; call < 200; call++) await engine();
    seconds[at].push((performance.now() - start) / 200e3);
  }
}
console.log(JSON.stringify({ seconds, version: ort.env.versions.web }));
