// Chooses among the builds of simd/kernels.cpp.
#pragma once

#include <string>
#include <vector>

#include "cpu/pass.h"

namespace cwt::cpu {

// Those that this processor can run, widest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();

// The formats that it multiplies in, for bfloat16 tensors and frozen float32, bfloat16 and int8.
std::vector<std::string> products();

// Uses the widest set that this processor has and that is no wider than the named one.
void limit_instruction_set(const std::string& name);

void run(ForwardPass pass, int64_t threads);
void run(const BackwardPass& pass, int64_t threads);

}  // namespace cwt::cpu
