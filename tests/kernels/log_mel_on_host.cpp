// Runs the CUDA kernel's own per-frame code on a CPU, one lane after another.
#include <algorithm>
#include <cstring>

#include "log_mel.h"

using namespace tvlt;

namespace {

struct HostWarp {
  bool backwards;  // a missing barrier would make the result depend on the order of the lanes
  Complex registers[kLanes][32];

  template <class Step>
  void each_lane(Step step) {
    for (int turn = 0; turn < kLanes; ++turn) {
      const int lane = backwards ? kLanes - 1 - turn : turn;
      step(lane, registers[lane]);
    }
  }
};

}  // namespace

extern "C" void fft(const Complex* points, Complex* bins) {
  Complex z[32];
  std::copy(points, points + 32, z);
  fft32(z);
  for (int k = 0; k < 32; ++k) bins[k] = z[reverse_5_bits(k)];
}

extern "C" void one_clip(const Clip* clip, const MelTables* tables, bool backwards, float* mel) {
  HostWarp warp{backwards, {}};
  FrameScratch scratch;
  const int frames = 1 + clip->length / kHop;
  for (int frame = 0; frame < frames; ++frame) {
    std::memset(&scratch, 0xff, sizeof scratch);  // NaN wherever the frame reads what it has not written
    mel_frame(warp, *clip, frame, *tables, scratch, [&](int band, float energy) { mel[frame * kBands + band] = energy; });
  }
  const float peak = *std::max_element(mel, mel + frames * kBands);
  std::transform(mel, mel + frames * kBands, mel, [&](float energy) { return scale_energy(energy, peak); });
}
