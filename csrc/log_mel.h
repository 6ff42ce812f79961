#pragma once

#include <cmath>

#include "mel_frame.h"

namespace tvlt {

constexpr int kMeanParts = 64;  // partial sums a clip

struct LogMelProblem {
  const float* waveforms;  // [clips][samples]
  const int32_t* lengths;  // [clips]
  int64_t clips, samples;
  bool reflects;     // see Clip
  float* workspace;  // [clips][kMeanParts + 1]: the partial sums, then the peak energy
  float* mel;        // [clips][1 + samples / kHop][kBands]
};

// Decibels, floored 80 below the clip's peak, with -60..20 mapped onto -1..1. NaN stays NaN, as in torch.
TVLT_INLINE float scale_energy(float energy, float peak) {
  const float floor = fmaxf(1e-8f * peak, 1e-6f);
  const float bounded = energy < floor ? floor : energy;
  const float value = 0.25f * log10f(bounded) + 0.5f;
  return value > 1.0f ? 1.0f : value < -1.0f ? -1.0f : value;
}

// Enqueues the kernels on `stream`; throws std::runtime_error if CUDA refuses.
void log_mel(const LogMelProblem& problem, const MelTables& tables, int device, void* stream);

}  // namespace tvlt
