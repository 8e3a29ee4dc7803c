/* Times calls of a built model named `m`, for measure.py. */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "m.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int time_calls(m_model *model, const ry_tensor *inputs, int count, double *seconds) {
    ry_tensor outputs[m_OUTPUTS];
    for (int call = 0; call < count; call++) {
        double start = now();
        if (m_run(model, inputs, outputs)) return 1;
        seconds[call] = now() - start;
    }
    return 0;
}

/* As a program, it gives one result of Silero VAD and then its peak memory. */
int main(void) {
    static float frame[576], state[256];
    int64_t rate = 16000, frame_shape[] = {1, 576}, state_shape[] = {2, 1, 128};
    ry_tensor inputs[] = {{frame, 2, frame_shape}, {state, 3, state_shape}, {&rate, 0, 0}};
    double seconds;
    if (time_calls(m_create(), inputs, 1, &seconds)) return 1;
    char line[200];
    for (FILE *status = fopen("/proc/self/status", "r"); status && fgets(line, sizeof line, status);)
        if (strstr(line, "VmHWM")) fputs(line, stdout);
    return 0;
}
