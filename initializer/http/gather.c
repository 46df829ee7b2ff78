/* The loop of gather.py, in C so that a whole chunk arrives without the interpreter lock.

   It is a plain library for ctypes. It is handed libcurl's functions, so it links to neither Python nor
   libcurl, and one build serves every version of both. */

#include <stdint.h>
#include <stdio.h>
#include <time.h>

/* Laid out as `_Transfer` in gather.py. */
struct transfer {
    int (*perform)(void *multi, int *running);
    int (*poll)(void *multi, void *others, unsigned count, int milliseconds, int *ready);
    void *multi;
    int full_burst, nap_milliseconds, most_milliseconds;
};

static int64_t milliseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

long gather(const struct transfer *transfer, FILE *body, int wanted, int naps_after) {
    const struct timespec nap = {.tv_nsec = transfer->nap_milliseconds * 1000000L};
    const int64_t deadline = milliseconds_now() + transfer->most_milliseconds;
    long held = 0;
    rewind(body);
    for (;;) {
        int running = 0;
        const int failed = transfer->perform(transfer->multi, &running);
        const long before = held;
        held = ftell(body);
        if (failed || !running || held >= wanted)
            return held;
        if (held - before >= transfer->full_burst)
            continue;
        const int64_t left = deadline - milliseconds_now();
        if (left <= 0)
            return held;
        if (held > before && held > naps_after)
            nanosleep(&nap, NULL);
        else
            transfer->poll(transfer->multi, NULL, 0, (int)left, NULL);
    }
}
