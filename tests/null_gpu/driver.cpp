// Replaces the CUDA runtime and driver, cuBLAS, cuFFT, cuDNN and NCCL. Device memory is host memory, and kernels do
// nothing. Every entry point that is not defined here is generated, and just succeeds.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// In the order of `Counts` in __init__.py.
struct Counts {
  long launches, triton_launches, synchronisations, pageable_copies, faults_in_capture, graph_replays;
};
extern "C" {
Counts null_gpu_counts;
}

namespace {

constexpr int CUDA_VERSION_NUMBER = 13000;
constexpr size_t CONTEXT_BYTES = 400 << 20;
constexpr size_t LARGEST_REAL_COPY = 1 << 20;  // larger ones hold pixels or weights, whose values nothing reads
void* const HANDLE = reinterpret_cast<void*>(8);

long setting(const char* name) { return atol(getenv(name)); }
int architecture() { return setting("NULL_GPU_SM"); }
size_t total_bytes() { return size_t(setting("NULL_GPU_MIB")) << 20; }

int shared_bytes() {
  switch (architecture()) {
    case 75: return 65536;
    case 80: return 166912;
    case 90: case 100: return 232448;
    default: return 101376;
  }
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return architecture() / 10;
    case cudaDevAttrComputeCapabilityMinor: return architecture() % 10;
    case cudaDevAttrMultiProcessorCount: return architecture() == 90 ? 132 : 84;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_bytes();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes() + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 1000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 384;
    default: return 0;
  }
}

// Pages that are never touched cost the host nothing, so the GPU may have more memory than the host.
class Memory {
 public:
  size_t used = 0;

  cudaError_t allocate(void** pointer, size_t bytes) {
    *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
    std::lock_guard lock(mutex_);
    sizes_[static_cast<char*>(*pointer)] = bytes;
    used += bytes;
    return cudaSuccess;
  }

  cudaError_t release(void* pointer) {
    std::lock_guard lock(mutex_);
    if (auto block = sizes_.extract(static_cast<char*>(pointer))) {
      munmap(pointer, block.mapped() + 1);
      used -= block.mapped();
    }
    return cudaSuccess;
  }

  bool holds(const void* pointer) {
    std::lock_guard lock(mutex_);
    auto block = sizes_.upper_bound(static_cast<const char*>(pointer));
    if (block == sizes_.begin()) return false;
    --block;
    return pointer < block->first + block->second;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

// Never destroyed, as torch frees memory while the process exits.
Memory& device_memory = *new Memory;
Memory& pinned_memory = *new Memory;

cudaError_t crash = cudaSuccess;  // once set, every later call returns it
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;
bool is_capturing = false;
cudaStream_t captured_stream = nullptr;
unsigned long long capture_id = 1;
double clock_ms = 0;  // a Triton kernel takes a hundredth of any other's time, so ours win every race

struct Launch {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
thread_local Launch pushed_launch;

cudaError_t noted(cudaError_t error) {
  if (error) last_error = error;
  return error;
}

cudaError_t fault_in_capture(const char* what) {
  null_gpu_counts.faults_in_capture++;
  fprintf(stderr, "null GPU: %s during a graph's capture\n", what);
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t launch(dim3 grid, cudaStream_t stream, double milliseconds = 1) {
  if (crash) return crash;
  null_gpu_counts.launches++;
  clock_ms += milliseconds;
  bool is_empty = !grid.x || !grid.y || !grid.z;
  if (is_empty || grid.x > 0x7fffffffu || grid.y > 65535 || grid.z > 65535) return cudaErrorInvalidConfiguration;
  if (is_capturing && stream != captured_stream) fault_in_capture("a launch on another stream");
  return cudaSuccess;
}

cudaError_t synchronise() {
  if (crash) return noted(crash);
  null_gpu_counts.synchronisations++;
  return is_capturing ? noted(fault_in_capture("a synchronisation")) : cudaSuccess;
}

int library_call() {
  constexpr int EXECUTION_FAILED = 13;
  return launch(dim3(), captured_stream) ? EXECUTION_FAILED : 0;
}

bool is_named_by(const char* variable, CUfunction kernel) {
  const char* text = getenv(variable);
  return text && strstr(reinterpret_cast<char*>(kernel), text);
}

int new_handle(void** handle) {
  *handle = calloc(1, 64);
  return 0;
}

int log_collective(const char* name, size_t count) {
  const char* prefix = getenv("NULL_GPU_NCCL_LOG");
  if (!prefix) return 0;
  char path[4096];
  snprintf(path, sizeof path, "%s.%s", prefix, getenv("RANK"));
  FILE* file = fopen(path, "a");
  fprintf(file, "%s %zu\n", name, count);
  return fclose(file);
}

int succeed() { return 0; }

// For an entry point that only returns `value` through a pointer.
template <typename Status = cudaError_t, typename Out, typename Value>
Status answer(Out* out, Value value) {
  *out = Out(value);
  return Status(0);
}

}  // namespace

extern "C" {

// The runtime: devices and errors

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, setting("NULL_GPU_COUNT")); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaPeekAtLastError() { return crash ? crash : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  snprintf(device->name, sizeof device->name, "Null GPU sm_%d", architecture());
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  device->totalGlobalMem = total_bytes();
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = 16;
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->regsPerBlock = device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  device->maxGridSize[1] = device->maxGridSize[2] = attribute(cudaDevAttrMaxGridDimY);
  device->l2CacheSize = 6 << 20;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* defined = dlsym(RTLD_DEFAULT, name);
  if (result) *result = cudaDriverEntryPointSuccess;
  return answer(function, defined ? defined : reinterpret_cast<void*>(succeed));
}

// The runtime: memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_bytes();
  return answer(free, total_bytes() - CONTEXT_BYTES - device_memory.used);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (crash) return noted(crash);
  if (CONTEXT_BYTES + device_memory.used + bytes > total_bytes()) return noted(cudaErrorMemoryAllocation);
  return noted(device_memory.allocate(pointer, bytes));
}

cudaError_t cudaFree(void* pointer) { return device_memory.release(pointer); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return pinned_memory.allocate(pointer, bytes); }
cudaError_t cudaFreeHost(void* pointer) { return pinned_memory.release(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (device_memory.holds(pointer)) attributes->type = cudaMemoryTypeDevice;
  if (pinned_memory.holds(pointer)) attributes->type = cudaMemoryTypeHost;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (crash) return noted(crash);
  if (kind == cudaMemcpyHostToDevice && !pinned_memory.holds(from)) null_gpu_counts.pageable_copies++;
  if (is_capturing && kind != cudaMemcpyDeviceToDevice) fault_in_capture("a copy to or from the host");
  if (bytes <= LARGEST_REAL_COPY) {
    memmove(to, from, bytes);
  } else if (kind == cudaMemcpyDeviceToHost) {
    memset(to, 0, bytes);
  }
  return launch(dim3(), stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return synchronise();
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes <= LARGEST_REAL_COPY) memset(to, value, bytes);
  return noted(launch(dim3(), stream));
}

// The runtime: streams, events and graphs. An event is the time at which it was recorded.

cudaError_t cudaDeviceSynchronize() { return synchronise(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronise(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronise(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return answer(stream, calloc(1, 64)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, calloc(1, sizeof(double))); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return answer((double*)event, clock_ms += 0.001); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t, unsigned) { return cudaEventRecord(event, 0); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return answer(milliseconds, *(double*)end - *(double*)start);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  is_capturing = true;
  captured_stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  is_capturing = false;
  capture_id++;
  return answer(graph, HANDLE);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, is_capturing && stream == captured_stream);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* dependency_count) {
  if (id) *id = capture_id;
  if (graph) *graph = cudaGraph_t(HANDLE);
  if (dependencies) *dependencies = nullptr;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  return answer(executable, HANDLE);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  null_gpu_counts.graph_replays++;
  return noted(crash);
}

// The runtime: torch's own kernels

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return noted(launch(grid, stream));
}

cudaError_t __cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return noted(launch(grid, stream));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return noted(launch(config->gridDim, config->stream));
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return answer(&pushed_launch, Launch{grid, block, shared, stream});
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed_launch.grid;
  *block = pushed_launch.block;
  *shared = pushed_launch.shared;
  return answer(stream, pushed_launch.stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = architecture() == 89 ? 86 : architecture();  // as torch is built
  attributes->maxDynamicSharedSizeBytes = shared_bytes();
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 2);
}

// The driver, which Triton uses. A kernel's handle is its name.

CUresult cuDeviceGetCount(int* count) { return answer<CUresult>(count, setting("NULL_GPU_COUNT")); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }
CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_VERSION_NUMBER); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, HANDLE); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, current_device); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer<CUresult>(value, attribute(which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer<CUresult>(is_active, 1);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  bool is_crash = error == CUDA_ERROR_ILLEGAL_ADDRESS;
  return answer<CUresult>(text, is_crash ? "an illegal memory access was encountered" : "invalid argument");
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = CUmodule(HANDLE);
  return CUresult(crash);
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  return answer<CUresult>(kernel, strdup(name));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return answer<CUresult>(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  void* pointer = reinterpret_cast<void*>(address);
  if (!device_memory.holds(pointer) && !pinned_memory.holds(pointer)) return CUDA_ERROR_INVALID_VALUE;
  return answer<CUresult>(static_cast<CUdeviceptr*>(value), address);
}

CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return CUresult(launch(dim3(x, y, z), stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  null_gpu_counts.triton_launches++;
  if (int(config->sharedMemBytes) > shared_bytes()) return CUDA_ERROR_INVALID_VALUE;
  cudaError_t error = launch(dim3(config->gridDimX, config->gridDimY, config->gridDimZ), config->hStream, 0.01);
  if (is_named_by("NULL_GPU_CRASH", kernel)) crash = cudaErrorIllegalAddress;
  while (is_named_by("NULL_GPU_HANG", kernel)) sleep(1);
  return CUresult(error);
}

// Applies the documented limits of a TMA descriptor.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  bool is_half = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  unsigned row_bytes = box[0] * (is_half ? 2 : 4);
  bool is_valid = architecture() >= 90 && size_t(base) % 16 == 0 && device_memory.holds(base);
  is_valid &= row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << swizzle);
  for (unsigned axis = 0; axis < rank; axis++) {
    is_valid &= shape[axis] && shape[axis] <= 1ul << 32 && box[axis] && box[axis] <= 256;
    is_valid &= axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ul << 40);
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// cuBLAS, cuFFT and cuDNN

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasLtMatmul() { return library_call(); }
int cublasGemmEx() { return library_call(); }
int cublasGemmStridedBatchedEx() { return library_call(); }
int cublasSgemm_v2() { return library_call(); }
int cublasDgemm_v2() { return library_call(); }
int cublasSgemv_v2() { return library_call(); }
int cublasSgemmStridedBatched() { return library_call(); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return answer(found, 1);
}

int cufftCreate(int* plan) { return answer(plan, 1); }

int cufftXtMakePlanMany(int, int, void*, void*, long, long, int, void*, long, long, int, long, size_t* workspace, int) {
  return answer(workspace, 0);
}

int cudnnCreate(void** handle) { return new_handle(handle); }
int cudnnBackendCreateDescriptor(int, void** descriptor) { return new_handle(descriptor); }
int cudnnBackendExecute() { return library_call(); }

// There is one engine for every problem, and all of its attributes are zero.
int cudnnBackendGetAttribute(void*, int, int type, long wanted, long* found, void* values) {
  enum { BOOLEAN = 2, INT64 = 3, DESCRIPTOR = 15, CHAR = 24 };
  if (found) *found = type == DESCRIPTOR || (wanted <= 1 && values);
  size_t bytes = type == INT64 ? 8 : type == BOOLEAN || type == CHAR ? 1 : 4;
  if (values && wanted > 0 && type != DESCRIPTOR) memset(values, 0, bytes);
  return 0;
}

// NCCL moves nothing, and logs each collective so that the ranks' sequences can be compared.

struct NcclId {
  char bytes[128];
};

int ncclGetUniqueId(NcclId* id) { return answer(id, NcclId{"null"}); }
int ncclCommInitRankConfig(void** communicator) { return new_handle(communicator); }
int ncclCommGetAsyncError(void*, int* error) { return answer(error, 0); }
int ncclAllReduce(void*, void*, size_t count) { return log_collective("all_reduce", count); }
int ncclAllGather(void*, void*, size_t count) { return log_collective("all_gather", count); }
int ncclReduceScatter(void*, void*, size_t count) { return log_collective("reduce_scatter", count); }
int ncclBroadcast(void*, void*, size_t count) { return log_collective("broadcast", count); }
int ncclBcast(void*, size_t count) { return log_collective("broadcast", count); }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
int ncclCommFinalize() { return 0; }
int ncclCommDestroy() { return 0; }
int ncclCommAbort() { return 0; }

}  // extern "C"
