#pragma once

// What Sluice uses of later versions of glibc. The wheel's build includes this in every file.

#include <dlfcn.h>
#include <linux/memfd.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

// As in <linux/fcntl.h>, which cannot be included beside <fcntl.h>.
#define F_ADD_SEALS 1033
#define F_GET_SEALS 1034
#define F_SEAL_SEAL 1
#define F_SEAL_SHRINK 2
#define F_SEAL_GROW 4

// As in <linux/tcp.h>.
#define TCP_NOTSENT_LOWAT 25

inline int memfd_create(const char* name, unsigned int flags) {
  return static_cast<int>(syscall(SYS_memfd_create, name, flags));
}

inline int getentropy(void* bytes, size_t size) {
  return syscall(SYS_getrandom, bytes, size, 0) == static_cast<long>(size) ? 0 : -1;
}

// Without this function, libstdc++ times all waits by the wall clock, and setting that clock back
// would stop the heartbeats. A machine with glibc 2.30 or later has it.
#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1
inline int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                                  clockid_t clock,
                                  const timespec* deadline) __asm__("sluice_cond_clockwait");
inline int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                                  clockid_t clock, const timespec* deadline) {
  static const auto of_glibc = reinterpret_cast<decltype(&pthread_cond_clockwait)>(
      dlsym(RTLD_DEFAULT, "pthread_cond_clockwait"));
  if (of_glibc != nullptr) return of_glibc(condition, mutex, clock, deadline);
  constexpr long kSecond = 1000000000;
  timespec now, wall;
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &wall);
  const long nanoseconds = kSecond + wall.tv_nsec + deadline->tv_nsec - now.tv_nsec;
  wall.tv_sec += deadline->tv_sec - now.tv_sec - 1 + nanoseconds / kSecond;
  wall.tv_nsec = nanoseconds % kSecond;
  return pthread_cond_timedwait(condition, mutex, &wall);
}
