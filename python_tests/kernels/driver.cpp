// Runs one pass of the CPU kernels with no Python, so that it can be built for another processor.
// Standard input has the arguments of cwt_ext._cpu's function. argv[1] limits the instruction set,
// and the tensors lie in the file argv[2].
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <optional>

#include "cpu/dispatch.h"
#include "cpu/packed_weights.h"
#include "cpu/stack.h"
#include "cpu/threads.h"

using namespace cwt;

char* memory;

template <class T = int64_t>
T next() {
  T value;
  std::cin >> value;
  return value;
}

template <>
View next<View>() {
  View view;
  if (!(view.given = next())) return view;
  view.data = memory + next();
  view.dtype = static_cast<Dtype>(next());
  view.rank = next();
  for (int axis = 0; axis < view.rank; ++axis) view.shape[axis] = next();
  for (int axis = 0; axis < view.rank; ++axis) view.strides[axis] = next();
  return view;
}

template <class T>
std::vector<T> next_list() {
  std::vector<T> list(next());
  for (T& item : list) item = next<T>();
  return list;
}

// Braces evaluate their elements in order.
int main(int, char** argv) {
  const int file = open(argv[2], O_RDWR);
  memory = static_cast<char*>(
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  const auto view = next<View>;
  const std::string function = next<std::string>();
  const LayerConfig config{next<std::string>(), next_list<int64_t>(), next_list<int64_t>(),
                           next() != 0};
  const View input = view(), batch_sizes = view(), h0 = view(), c0 = view();
  const std::vector<View> weights = next_list<View>();
  const int64_t directions = next(), clock = next(), layers = next();
  const bool lowered = next();
  const cpu::Stack stack{config,  input,  batch_sizes, h0,    c0,
                         weights, layers, directions,  clock, lowered};
#ifdef _OPENMP
  cpu::borrow_threads_of("libgomp.so.1");
#endif
  cpu::limit_instruction_set(argv[1]);
  std::cout << cpu::instruction_set();

  if (function == "forward") {
    const cpu::StackOutputs outputs{view(), view(), view()};
    const View reserve = view();
    std::optional<cpu::PackedWeights> frozen;
    if (const auto precision = next<std::string>(); precision != "0") frozen.emplace(precision);
    cpu::forward(stack, outputs, reserve, frozen ? &*frozen : nullptr, next());
    return 0;
  }
  const View reserve = view();
  const cpu::StackOutputs d_outputs{view(), view(), view()};
  const cpu::StackGradients gradients{view(), view(), view(), next_list<View>()};
  cpu::backward(stack, reserve, d_outputs, gradients, next());
}
