# Sets `output_variable` to CMake's names for the architectures to build: those of TORCH_CUDA_ARCH_LIST, else
# those of the installed GPUs, else the common ones. If TORCH_CUDA_ARCH_LIST names none, the newest also gets
# PTX, which later GPUs compile at run time.
function(select_architectures output_variable)
  string(REGEX MATCHALL "[^ ;,]+" requested "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT requested OR requested STREQUAL "native")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE installed ERROR_QUIET)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-arch
      OUTPUT_VARIABLE supported COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "[^\r\n]+" installed "${installed}")
    string(REGEX REPLACE "compute_([0-9]+)([0-9])\r?\n" "\\1.\\2;" supported "${supported}")
    set(common 8.0 9.0 10.0 12.0)
    foreach(candidates IN ITEMS installed common)
      set(requested "")
      foreach(candidate IN LISTS ${candidates})
        if(candidate IN_LIST supported)
          list(APPEND requested ${candidate})
        endif()
      endforeach()
      if(requested)
        break()
      endif()
    endforeach()
    list(SORT requested COMPARE NATURAL)
    string(APPEND requested "+PTX")
  endif()

  foreach(alias IN ITEMS "Ampere.Tegra=8.7" "Blackwell.Tegra=11.0" "Volta=7.0+PTX" "Turing=7.5+PTX"
      "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX" "Hopper=9.0+PTX" "Blackwell=10.0 10.3 12.0 12.1+PTX")
    string(REGEX MATCH "(.*)=(.*)" alias "${alias}")
    string(REGEX REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" requested "${requested}")
  endforeach()
  string(REPLACE " " ";" requested "${requested}")

  set(names "")
  foreach(entry IN LISTS requested)
    # The kernels use no instruction that needs an architecture-specific suffix, as in 9.0a.
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])[af]?(\\+PTX)?$")
      message(FATAL_ERROR
        "TORCH_CUDA_ARCH_LIST must hold entries such as 8.0, 9.0+PTX or Hopper; got '${entry}'")
    endif()
    list(APPEND names ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
    if(CMAKE_MATCH_3)
      list(APPEND names ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES names)
  set(${output_variable} "${names}" PARENT_SCOPE)
endfunction()
