/* Counts the CPU time samples in which the running thread holds Python's interpreter lock.
   A handler written in Python would run only once it held the lock itself. */

#include <signal.h>
#include <stddef.h>
#include <sys/time.h>

int PyGILState_Check(void);

_Atomic long samples, locked_samples;

static void count(int signal_number) {
    samples++;
    locked_samples += PyGILState_Check();
}

/* Zero stops the sampling. */
void sample_every(int microseconds) {
    struct sigaction action = {.sa_handler = count, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &timer, NULL);
}
