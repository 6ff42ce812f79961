// Log-Mel in three launches: each clip's mean, each frame's Mel energies, and decibels under the clip's peak.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "log_mel.h"

namespace tvlt {
namespace {

constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kFramesPerBlock = 4;  // a warp each; neighbours share three quarters of their samples in L1
constexpr int kSumThreads = 256;
constexpr int kScaleFrames = 8;  // frames that a block of scale_kernel covers, a warp each

struct DeviceWarp {
  int lane;
  Complex registers[32];

  template <class Step>
  TVLT_INLINE void each_lane(Step step) {
    step(lane, registers);
#ifdef __CUDA_ARCH__
    __syncwarp();
#endif
  }
};

__device__ float warp_sum(float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

TVLT_INLINE int frame_count(int64_t samples) { return 1 + samples / kHop; }
TVLT_INLINE int divide_up(int count, int size) { return (count + size - 1) / size; }
__device__ float* clip_workspace(const LogMelProblem& p, int64_t clip) { return p.workspace + clip * (kMeanParts + 1); }
__device__ float* frame_bands(const LogMelProblem& p, int64_t clip, int frame) {
  return p.mel + (clip * frame_count(p.samples) + frame) * kBands;
}

// The order of additions depends on the clip's length alone, so its mean is the same in any batch.
__global__ void __launch_bounds__(kSumThreads) sum_kernel(LogMelProblem p) {
  __shared__ float warp_sums[kSumThreads / kLanes];
  const int64_t clip = blockIdx.x / kMeanParts;
  const int part = blockIdx.x % kMeanParts, length = p.lengths[clip];
  const float* samples = p.waveforms + clip * p.samples;
  float sum = 0.0f;
#pragma unroll 8
  for (int at = part * kSumThreads + threadIdx.x; at < length; at += kMeanParts * kSumThreads) sum += samples[at];
  sum = warp_sum(sum);
  if (threadIdx.x % kLanes == 0) warp_sums[threadIdx.x / kLanes] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kSumThreads / kLanes; ++warp) sum += warp_sums[warp];
  clip_workspace(p, clip)[part] = sum;
  if (part == 0) clip_workspace(p, clip)[kMeanParts] = 0.0f;
}

__global__ void __launch_bounds__(kFramesPerBlock* kLanes, 4) energy_kernel(LogMelProblem p, MelTables tables) {
  __shared__ FrameScratch scratch[kFramesPerBlock];
  const int blocks_per_clip = divide_up(frame_count(p.samples), kFramesPerBlock), warp_id = threadIdx.x / kLanes;
  const int64_t clip = blockIdx.x / blocks_per_clip;
  const int frame = blockIdx.x % blocks_per_clip * kFramesPerBlock + warp_id, length = p.lengths[clip];
  if (frame >= frame_count(length)) return;

  DeviceWarp warp;
  warp.lane = threadIdx.x % kLanes;
  float* workspace = clip_workspace(p, clip);
  static_assert(kMeanParts == 2 * kLanes);
  const float sum = warp_sum(workspace[warp.lane] + workspace[kLanes + warp.lane]);
  const float mean = p.reflects ? 0.0f : sum / max(length, 1);
  float* bands = frame_bands(p, clip, frame);
  float peak = 0.0f;
  mel_frame(warp, Clip{p.waveforms + clip * p.samples, length, mean, p.reflects}, frame, tables, scratch[warp_id],
            [&](int band, float energy) {
              bands[band] = energy;
              peak = fmaxf(peak, energy);
            });
  // Floats that are not negative sort as their bit patterns do.
  const int peak_bits = __reduce_max_sync(kWholeWarp, __float_as_int(peak));
  if (warp.lane == 0) atomicMax(reinterpret_cast<int*>(workspace + kMeanParts), peak_bits);
}

__global__ void __launch_bounds__(kScaleFrames* kLanes) scale_kernel(LogMelProblem p) {
  const int blocks_per_clip = divide_up(frame_count(p.samples), kScaleFrames);
  const int64_t clip = blockIdx.x / blocks_per_clip;
  const int frame = blockIdx.x % blocks_per_clip * kScaleFrames + threadIdx.x / kLanes;
  if (frame >= frame_count(p.samples)) return;
  float4& bands = reinterpret_cast<float4*>(frame_bands(p, clip, frame))[threadIdx.x % kLanes];
  if (frame >= frame_count(p.lengths[clip])) {
    bands = {-1.0f, -1.0f, -1.0f, -1.0f};
    return;
  }
  const float peak = clip_workspace(p, clip)[kMeanParts];
  const float4 energy = bands;
  bands = {scale_energy(energy.x, peak), scale_energy(energy.y, peak), scale_energy(energy.z, peak),
           scale_energy(energy.w, peak)};
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("log_mel: ") + cudaGetErrorString(status));
}

}  // namespace

void log_mel(const LogMelProblem& p, const MelTables& tables, int device, void* stream_handle) {
  if (p.clips == 0) return;
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  const int frames = frame_count(p.samples);
  check(cudaSetDevice(device));  // this module has its own copy of the runtime; the caller restores torch's
  sum_kernel<<<p.clips * kMeanParts, kSumThreads, 0, stream>>>(p);
  check(cudaGetLastError());
  energy_kernel<<<p.clips * divide_up(frames, kFramesPerBlock), kFramesPerBlock * kLanes, 0, stream>>>(p, tables);
  check(cudaGetLastError());
  scale_kernel<<<p.clips * divide_up(frames, kScaleFrames), kScaleFrames * kLanes, 0, stream>>>(p);
  check(cudaGetLastError());
}

}  // namespace tvlt
