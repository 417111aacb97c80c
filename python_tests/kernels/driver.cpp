// Runs one pass of the CPU kernels with no Python, so that it can be built for another processor.
// Standard input has the arguments of cwt_ext._cpu's function; tensors lie in the file argv[1].
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>

#include "cpu/dispatch.h"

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
  const int file = open(argv[1], O_RDWR);
  memory = static_cast<char*>(
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  const auto view = next<View>;
  const bool forward = next<std::string>() == "forward";
  const LayerConfig config{next<std::string>(), next_list<int64_t>(), next_list<int64_t>(),
                           next() != 0};
  const Problem problem{config, view(), view(), view(), view(), next_list<View>(), next(), next()};
  if (forward) {
    cpu::run(cpu::ForwardPass{problem, view(), view(), view(), view()}, 1);
    return 0;
  }
  cpu::BackwardPass pass{problem, view(), view(), view(), view(), view(), view(), view()};
  problem.read_parameters(next_list<View>(), pass.d_parameters);
  cpu::run(pass, 1);
}
