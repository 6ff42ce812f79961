// One warp turns one frame of 2,048 samples into 128 Mel energies, without touching device memory between.
//
// Even and odd samples form 1,024 complex points, whose FFT factors as 32 x 32: each lane transforms a
// column, the warp transposes through shared memory, and each lane transforms a row.
#pragma once

#include <cstdint>

#include "fft32.h"

namespace tvlt {

constexpr int kLanes = 32;
constexpr int kFrameSamples = 2048;
constexpr int kHop = 512;
constexpr int kPoints = kFrameSamples / 2;
constexpr int kBands = 128;
constexpr int kRowPitch = kLanes + 1;  // the extra column keeps the transpose free of bank conflicts

// Built once a device by tvlt_kernels/mel.py.
struct MelTables {
  const Complex* window;         // [1024] Hann weights of samples 2n and 2n + 1
  const Complex* twiddles;       // [32][32] exp(-2 pi i row column / 1024)
  const Complex* real_twiddles;  // [512] exp(-2 pi i k / 2048)
  const int32_t* first_bins;     // [128] the bin of each band's first tap
  const int32_t* first_taps;     // [5] the rows of `taps` that each group of 32 bands spans
  const float* taps;             // [rows][32] band weights, a lane's down a column, padded with zeros
};

// A warp's shared memory. Its three uses follow one another, with a barrier between.
union FrameScratch {
  float transposed[kLanes * kRowPitch];
  Complex upper_points[kPoints / 2];
  float power[kPoints + 1];
};

struct Clip {
  const float* samples;
  int length;
  float mean;
  bool reflects;  // mirror its ends and keep its mean, as Hugging Face does, instead of padding with zeros
};

TVLT_INLINE float centred_sample(const Clip& clip, int at) {
  if (clip.reflects) {
    if (clip.length <= 1) at = 0;
    // A clip shorter than half a frame is mirrored again and again.
    while (clip.length > 1 && (at < 0 || at >= clip.length)) at = at < 0 ? -at : 2 * (clip.length - 1) - at;
  }
  return at >= 0 && at < clip.length ? clip.samples[at] - clip.mean : 0.0f;
}

TVLT_INLINE void load_column(const Clip& clip, int frame, const MelTables& tables, int lane, Complex (&z)[32]) {
  const int first = frame * kHop - kFrameSamples / 2;
  const bool inside = first >= 0 && first + kFrameSamples <= clip.length;
  if (inside) {  // all but the four frames at a clip's ends: no bounds to check
    const float* samples = clip.samples + first + 2 * lane;
    TVLT_UNROLL
    for (int row = 0; row < 32; ++row) {
      z[row] = {samples[2 * kLanes * row] - clip.mean, samples[2 * kLanes * row + 1] - clip.mean};
    }
  } else {
    TVLT_UNROLL
    for (int row = 0; row < 32; ++row) {
      const int at = first + 2 * (kLanes * row + lane);
      z[row] = {centred_sample(clip, at), centred_sample(clip, at + 1)};
    }
  }
  TVLT_UNROLL
  for (int row = 0; row < 32; ++row) {
    const Complex weights = tables.window[kLanes * row + lane];
    z[row] = {z[row].re * weights.re, z[row].im * weights.im};
  }
}

// The power in bins k and 1024 - k of the real FFT, as `re` and `im`, from those points of the complex one.
TVLT_INLINE Complex mirrored_powers(Complex point, Complex mirror, Complex twiddle) {
  const Complex even = {point.re + mirror.re, point.im - mirror.im};
  const Complex odd = Complex{point.im + mirror.im, mirror.re - point.re} * twiddle;
  const Complex low = even + odd, high = even - odd;
  return {0.25f * (low.re * low.re + low.im * low.im), 0.25f * (high.re * high.re + high.im * high.im)};
}

// `warp.each_lane(step)` runs step(lane, that lane's registers) on all 32 lanes, then waits for them all.
// Real and imaginary parts cross separately: half the shared memory lets twice the warps share a processor.
template <float Complex::*Part, class Warp>
TVLT_INLINE void transpose(Warp& warp, FrameScratch& scratch) {
  warp.each_lane([&](int lane, Complex(&z)[32]) {
    TVLT_UNROLL
    for (int row = 0; row < 32; ++row) scratch.transposed[kRowPitch * row + lane] = z[reverse_5_bits(row)].*Part;
  });
  warp.each_lane([&](int lane, Complex(&z)[32]) {
    TVLT_UNROLL
    for (int column = 0; column < 32; ++column) z[column].*Part = scratch.transposed[kRowPitch * lane + column];
  });
}

// `emit(band, energy)` is called once for each band.
template <class Warp, class Emit>
TVLT_INLINE void mel_frame(Warp& warp, const Clip& clip, int frame, const MelTables& tables,
                           FrameScratch& scratch, Emit emit) {
  warp.each_lane([&](int lane, Complex(&z)[32]) {
    load_column(clip, frame, tables, lane, z);
    fft32(z);
    TVLT_UNROLL
    for (int row = 1; row < 32; ++row) {
      z[reverse_5_bits(row)] = z[reverse_5_bits(row)] * tables.twiddles[kLanes * row + lane];
    }
  });
  transpose<&Complex::re>(warp, scratch);
  transpose<&Complex::im>(warp, scratch);
  warp.each_lane([&](int lane, Complex(&z)[32]) {
    fft32(z);  // the lane now holds points lane, lane + 32, ...; it keeps the lower half and shares the upper
    TVLT_UNROLL
    for (int i = 16; i < 32; ++i) scratch.upper_points[kLanes * (i - 16) + lane] = z[reverse_5_bits(i)];
  });
  warp.each_lane([&](int lane, Complex(&z)[32]) {
    TVLT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int k = kLanes * i + lane;
      Complex& point = z[reverse_5_bits(i)];
      const Complex mirror = k == 0 ? point : scratch.upper_points[kPoints / 2 - k];
      point = mirrored_powers(point, mirror, tables.real_twiddles[k]);
    }
  });
  warp.each_lane([&](int lane, Complex(&z)[32]) {
    TVLT_UNROLL
    for (int i = 0; i < 16; ++i) {
      scratch.power[kLanes * i + lane] = z[reverse_5_bits(i)].re;
      scratch.power[kPoints - kLanes * i - lane] = z[reverse_5_bits(i)].im;
    }
    const Complex middle = z[reverse_5_bits(16)];  // in lane 0 this is point 512, which mirrors itself
    if (lane == 0) scratch.power[kPoints / 2] = middle.re * middle.re + middle.im * middle.im;
  });
  warp.each_lane([&](int lane, Complex(&)[32]) {
    for (int group = 0; group < kBands / kLanes; ++group) {
      const int band = kLanes * group + lane;
      const int first_tap = tables.first_taps[group], tap_count = tables.first_taps[group + 1] - first_tap;
      const float* power = scratch.power + tables.first_bins[band];
      const float* taps = tables.taps + kLanes * first_tap + lane;
      float energy = 0.0f;
      for (int tap = 0; tap < tap_count; ++tap) energy += taps[kLanes * tap] * power[tap];
      emit(band, energy);
    }
  });
}

}  // namespace tvlt
