// A 32-point FFT that one thread holds entirely in registers. Compiles for the host too, where it is tested.
#pragma once

#ifdef __CUDACC__
#define TVLT_INLINE __host__ __device__ __forceinline__
#define TVLT_UNROLL _Pragma("unroll")
#else
#define TVLT_INLINE inline
#define TVLT_UNROLL
#endif

namespace tvlt {

struct alignas(8) Complex {
  float re, im;
};

TVLT_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
TVLT_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
TVLT_INLINE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

TVLT_INLINE constexpr int reverse_5_bits(int i) {
  return (i & 1) << 4 | (i & 2) << 2 | (i & 4) | (i & 8) >> 2 | (i & 16) >> 4;
}

// z * exp(-2 pi i step / 32) for 0 <= step < 16. Once unrolled, `step` is a constant and the branches vanish.
TVLT_INLINE Complex rotate(Complex z, int step) {
  constexpr float cosine[9] = {1.0f,           0.98078528040f, 0.92387953251f, 0.83146961230f, 0.70710678119f,
                               0.55557023302f, 0.38268343237f, 0.19509032202f, 0.0f};
  if (step == 0) return z;
  if (step == 8) return {z.im, -z.re};
  if (step < 8) return z * Complex{cosine[step], -cosine[8 - step]};
  return z * Complex{-cosine[16 - step], -cosine[step - 8]};
}

// Decimation in frequency, in place: bin k ends up in z[reverse_5_bits(k)].
template <int Half = 16>
TVLT_INLINE void fft32(Complex (&z)[32]) {
  TVLT_UNROLL
  for (int pair = 0; pair < 16; ++pair) {
    const int offset = pair % Half, low = pair / Half * 2 * Half + offset;
    const Complex a = z[low], b = z[low + Half];
    z[low] = a + b;
    z[low + Half] = rotate(a - b, offset * 16 / Half);
  }
  if constexpr (Half > 1) fft32<Half / 2>(z);
}

}  // namespace tvlt
