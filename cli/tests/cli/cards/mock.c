// Stands in for libcuda and libnvrtc, to test how recogem meets a driver's failures. It runs no kernel: device memory
// is only addresses, and every download gives zeros. It has only functions that driver 535 has.
//
// A setting is a number in a file of that name, in the working folder, so a test can change it under a running server.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, HAS_POOLS = 115 };

static int setting(const char* name, int value) {
  FILE* file = fopen(name, "r");
  if (file) {
    if (fscanf(file, "%d", &value) != 1) abort();
    fclose(file);
  }
  return value;
}

// As on a real card, a kernel's fault is returned by every later wait.
static _Atomic int fault;
static _Atomic uint64_t next_address = 1ull << 40;
static _Thread_local void* current;

#define SUCCEEDS(name) \
  int name() { return OK; }
#define MAKES_HANDLE(name) \
  int name(void** handle) { return *handle = &next_address, OK; }

int cuInit() { return setting("init", OK); }
int cuDriverGetVersion(int* version) { return *version = setting("cuda", 13000), OK; }
int cuDeviceGetCount(int* count) { return *count = 1, OK; }
int cuDeviceGet(int* device) { return *device = 0, OK; }
int cuDeviceGetName(char* name) { return strcpy(name, "Mock card"), OK; }
int cuCtxGetCurrent(void** context) { return *context = current, OK; }
int cuCtxSetCurrent(void* context) { return current = context, OK; }

int cuDeviceGetAttribute(int* value, int attribute) {
  switch (attribute) {
    case MULTIPROCESSORS: return *value = 132, OK;
    case MAJOR: return *value = setting("arch", 90) / 10, OK;
    case MINOR: return *value = setting("arch", 90) % 10, OK;
    case HAS_POOLS: return *value = setting("pools", 1), OK;
    default: abort();
  }
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  *total = 80ull << 30;
  *free = (size_t)setting("free_mib", 80 << 10) << 20;
  return OK;
}

int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  bytes = (bytes + 1023) / 1024 * 1024;
  *address = (next_address += bytes) - bytes;
  return OK;
}

static int of_pools(void) { return setting("pools", 1) ? OK : NOT_SUPPORTED; }
int cuMemAllocAsync(uint64_t* address, size_t bytes) { return of_pools() ?: cuMemAlloc_v2(address, bytes); }
int cuDeviceGetDefaultMemPool(void** pool) { return *pool = &next_address, of_pools(); }
int cuMemPoolGetAttribute(void* pool, int attribute, uint64_t* value) { return *value = 0, OK; }
int cuMemHostAlloc(void** host, size_t bytes) { return *host = malloc(bytes), OK; }
int cuMemFreeHost(void* host) { return free(host), OK; }
int cuMemcpyDtoHAsync_v2(void* host, uint64_t device, size_t bytes) { return memset(host, 0, bytes), OK; }
int cuEventElapsedTime(float* ms) { return *ms = 0.001f, OK; }
int cuStreamSynchronize() { return fault; }
int cuCtxSynchronize() { return fault; }
int cuStreamEndCapture(void* stream, void** graph) { return *graph = &next_address, OK; }

// Only staging launches single kernels. Requests replay graphs.
int cuLaunchKernelEx() {
  int result = setting("launch", OK);
  if (result != ILLEGAL_ADDRESS) return result;
  fault = result;
  return OK;
}

MAKES_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_HANDLE(cuEventCreate)
MAKES_HANDLE(cuGraphInstantiateWithFlags)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuStreamCreateWithPriority)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuGraphUpload)
SUCCEEDS(cuMemFreeAsync)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuMemPoolTrimTo)
SUCCEEDS(cuMemcpyHtoDAsync_v2)
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamBeginCapture_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuTensorMapEncodeTiled)

int nvrtcVersion(int* major, int* minor) { return *major = setting("nvrtc", 13), *minor = 0, OK; }
int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = 1, OK; }
int nvrtcGetProgramLogSize(void* program, size_t* size) { return *size = 1, OK; }
int nvrtcGetProgramLog(void* program, char* log) { return *log = 0, OK; }

static _Atomic int compiling;

// Only so many kernels compile, and the rest wait until the setting is raised.
int nvrtcCompileProgram() {
  static _Atomic int started;
  ++compiling;
  for (int nth = ++started; nth > setting("compiles", nth);) usleep(1000);
  return --compiling, OK;
}

// Like NVRTC, this cannot be unloaded while it compiles.
__attribute__((destructor)) static void unload(void) {
  if (compiling) abort();
}

MAKES_HANDLE(nvrtcCreateProgram)
SUCCEEDS(nvrtcDestroyProgram)
SUCCEEDS(nvrtcGetCUBIN)
