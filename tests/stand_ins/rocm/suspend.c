// Preloaded, it makes the machine look as if it had slept for a day: only CLOCK_BOOTTIME ran on.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int (*read_clock)(clockid_t, struct timespec*);

__attribute__((constructor)) static void find_clock(void) {
  read_clock = dlsym(RTLD_NEXT, "clock_gettime");
}

int clock_gettime(clockid_t clock, struct timespec* time) {
  int status = read_clock ? read_clock(clock, time) : syscall(SYS_clock_gettime, clock, time);
  if (status == 0 && clock == CLOCK_BOOTTIME) time->tv_sec += 24 * 60 * 60;
  return status;
}
