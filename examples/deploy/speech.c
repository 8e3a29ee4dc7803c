/* Prints where a WAV file holds speech, with Silero VAD (by the Silero Team, MIT).
 *
 *     relayish build silero_vad.onnx vad.a 'Tensor[1, 576]' 'Tensor[2, 1, 128]' int
 *     cc -I. examples/deploy/speech.c vad.a -lm -o speech && ./speech recording.wav
 *
 * It reads integer PCM or float32, with any number of channels, at any rate.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vad.h"

enum { RATE = 16000, HOP = 512, CONTEXT = 64, PCM = 1, FLOAT = 3, EXTENSIBLE = 0xFFFE };
static const double THRESHOLD = 0.5, LEAST_SILENCE = 0.2, LEAST_SPEECH = 0.1;

typedef struct {
    FILE *file;
    uint32_t format, channels, rate, width, left;
    uint32_t owed; /* of the last sample that was read, in 16,000ths */
    double sample;
} Wav;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static uint32_t number(const unsigned char *bytes, uint32_t count) {
    return count ? bytes[0] | number(bytes + 1, count - 1) << 8 : 0;
}

static Wav open_wav(const char *path) {
    Wav wav = {fopen(path, "rb"), 0, 0, 0, 0, 0, 0, 0};
    unsigned char head[12], form[26] = {0};
    if (!wav.file) fail(path, "cannot be opened");
    if (fread(head, 12, 1, wav.file) != 1 || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4))
        fail(path, "is not a WAV file");
    for (;;) {
        if (fread(head, 8, 1, wav.file) != 1) fail(path, "has no samples");
        wav.left = number(head + 4, 4);
        if (!memcmp(head, "data", 4)) break;
        size_t wanted = memcmp(head, "fmt ", 4) ? 0 : wav.left < sizeof form ? wav.left : sizeof form;
        fseek(wav.file, (long)(wav.left - fread(form, 1, wanted, wav.file)) + wav.left % 2, SEEK_CUR);
    }
    wav.format = number(form + (number(form, 2) == EXTENSIBLE ? 24 : 0), 2);
    wav.channels = number(form + 2, 2), wav.rate = number(form + 4, 4);
    wav.width = (number(form + 14, 2) + 7) / 8;
    int known = wav.format == PCM ? wav.width >= 1 && wav.width <= 4 : wav.format == FLOAT && wav.width == 4;
    if (!known || !wav.channels || !wav.rate) fail(path, "is neither integer PCM nor float32");
    return wav;
}

/* The mean of the channels. Gives 0 at the end. */
static int read_sample(Wav *wav) {
    wav->sample = 0;
    for (uint32_t channel = 0; channel < wav->channels; channel++, wav->left -= wav->width) {
        unsigned char bytes[4];
        if (wav->left < wav->width || fread(bytes, wav->width, 1, wav->file) != 1) return 0;
        uint32_t bits = number(bytes, wav->width) << (32 - 8 * wav->width);
        float real = (int32_t)(wav->width == 1 ? bits ^ 0x80000000 : bits) / 2147483648.0f;
        if (wav->format == FLOAT) memcpy(&real, &bits, 4);
        wav->sample += real / wav->channels;
    }
    return 1;
}

/* Each sample at 16 kHz is the mean over its own stretch of time. Gives how many there were. */
static int read_hop(Wav *wav, float *out) {
    memset(out, 0, HOP * sizeof *out);
    for (int done = 0; done < HOP; done++)
        for (uint32_t needed = wav->rate, share; needed; needed -= share, wav->owed -= share) {
            if (!wav->owed && !read_sample(wav)) return done;
            if (!wav->owed) wav->owed = RATE;
            share = needed < wav->owed ? needed : wav->owed;
            out[done] += (float)(wav->sample * share / wav->rate);
        }
    return HOP;
}

static int print_segment(double start, double end, double length) {
    if (start < 0 || end - start < LEAST_SPEECH) return 0;
    printf("%7.2f s to %7.2f s\n", start, end < length ? end : length);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage", "speech FILE.wav");
    Wav wav = open_wav(argv[1]);
    vad_model *model = vad_create();
    if (!model) fail("vad", vad_error(NULL));

    static float frame[CONTEXT + HOP], zeros[2 * 128];
    int64_t rate = RATE, frame_shape[] = {1, CONTEXT + HOP}, state_shape[] = {2, 1, 128};
    ry_tensor inputs[vad_INPUTS] = {{frame, 2, frame_shape}, {zeros, 3, state_shape}, {&rate, 0, NULL}};
    ry_tensor outputs[vad_OUTPUTS];
    double start = -1, end = 0, length = 0;
    int speaking = 0, found = 0;
    for (long hop = 0, count; (count = read_hop(&wav, frame + CONTEXT)); hop++) {
        if (vad_run(model, inputs, outputs)) fail("vad", vad_error(model));
        inputs[1] = outputs[1]; /* The state goes round with no copy. */
        memcpy(frame, frame + HOP, CONTEXT * sizeof *frame);

        double now = (double)hop * HOP / RATE;
        length = now + (double)count / RATE;
        speaking = *(float *)outputs[0].data >= (speaking ? 0.7 : 1) * THRESHOLD;
        if (speaking && (start < 0 || now - end >= LEAST_SILENCE)) {
            found += print_segment(start, end, length);
            start = now;
        }
        if (speaking) end = now + (double)HOP / RATE;
    }
    if (!(found + print_segment(start, end, length))) puts("no speech");
    vad_destroy(model);
    fclose(wav.file);
    return 0;
}
