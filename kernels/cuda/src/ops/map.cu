// An elementwise formula in f32. A thread writes one vector.
//
// generated.cuh has `formula(x)`, whose arguments are the MATRICES and then the vectors, and each one's `stretch`: how
// many columns of the result one of its own stands for.
#include "activation.cuh"
#include "generated.cuh"

constexpr int VECS = ceil_div(WIDTH, 8);

// One of the two is set.
struct Argument {
  Matrix matrix;
  const float* vector;
};

struct Arguments {
  Argument argument[ARGUMENTS];
};

extern "C" __global__ void map(Matrix out, const __grid_constant__ Arguments arguments, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / VECS;
  u32 first = thread_index() % VECS * 8;
  if (row >= rows) return;
  float x[8][ARGUMENTS];
  repeat<ARGUMENTS>([&](auto index) INLINE {
    constexpr int a = decltype(index){};
    constexpr int STRETCH = stretch(a);
    auto [matrix, vector] = arguments.argument[a];
    vector = static_cast<const float*>(__builtin_assume_aligned(vector, 16));
    Vec whole = a < MATRICES && STRETCH == 1 ? matrix.load(row, first) : Vec{};
    UNROLL
    for (int i = 0; i < 8; ++i) {
      u32 column = STRETCH == 1 ? first + i : min(STRETCH % 8 ? first + i : first, WIDTH - 1) / STRETCH;
      x[i][a] = a >= MATRICES ? vector[column] : STRETCH == 1 ? element(whole, i) : low(*matrix.at(row, column));
    }
  });
  out.store(row, first,
            vec_of([&](int i) INLINE { return WIDTH % 8 == 0 || first + i < WIDTH ? formula(x[i]) : 0.f; }));
}
