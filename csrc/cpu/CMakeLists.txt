option(CWT_SANITIZE "Build the CPU kernels with AddressSanitizer and UBSan" OFF)

add_library(cwt_cpu INTERFACE)
target_link_libraries(cwt_cpu INTERFACE ${CMAKE_DL_LIBS})
if(CWT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1)
  target_link_options(cwt_cpu INTERFACE ${sanitizers})
endif()
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast)

function(add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_sources(cwt_cpu INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_instruction_set name)
  add_objects(cwt_${name} simd/kernels.cpp)
  target_compile_definitions(cwt_${name} PRIVATE CWT_ISA=${name})
  target_compile_options(cwt_${name} PRIVATE ${ARGN})
endfunction()

# Narrowest first: of an inline function that several objects define, the linker keeps the first,
# and that copy must run wherever any of its callers can.
add_objects(cwt_common buffer.cpp dispatch.cpp packed_weights.cpp partition.cpp pass.cpp plan.cpp
            stack.cpp threads.cpp wiring.cpp)
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_instruction_set(neon_bf16 -march=armv8.2-a+dotprod+bf16)
endif()
