# Every source folder is one target, so that a dependency against the arrows of
# docs/architecture.md fails to link.

add_library(parorch_warnings INTERFACE)
target_include_directories(parorch_warnings INTERFACE ${PROJECT_SOURCE_DIR})
# Designated initialisers leave optional fields out on purpose.
target_compile_options(parorch_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wswitch-enum;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${PARORCH_WERROR}>>:-Werror>")
add_library(parorch_options INTERFACE)
target_link_libraries(parorch_options INTERFACE parorch_warnings)

if(PARORCH_SANITIZE)
  # Optimising instrumented code takes far longer than it saves.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -D_GLIBCXX_ASSERTIONS")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(parorch_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  # With GCC's shared runtimes, UBSan ignores log_path.
  target_link_options(parorch_options INTERFACE ${sanitizers}
    "$<$<CXX_COMPILER_ID:GNU>:-static-libasan;-static-libubsan>")
endif()

if(PARORCH_FUZZ)
  target_compile_options(parorch_options INTERFACE -fsanitize=fuzzer-no-link)
endif()

# Records name the build that made them by this id.
target_link_options(parorch_options INTERFACE LINKER:--build-id)

# Most of a file's time goes to the templates of nlohmann/json, fmt and the standard library, which a
# folder's files share. So the private names of a folder's files must differ.
function(parorch_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${PARORCH_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# parorch_library(NAME FOLDER [LIBRARY...]): the sources in FOLDER as parorch_NAME.
function(parorch_library name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(parorch_${name} STATIC ${sources})
  parorch_unity(parorch_${name})
  target_link_libraries(parorch_${name} PUBLIC parorch_options ${ARGN})
endfunction()

# parorch_preloaded(TARGET): a library for LD_PRELOAD. It enters users' programs, so it takes no
# sanitizer, and must not bring a libstdc++ that is older than theirs.
function(parorch_preloaded target)
  set(folder lib/parorch/preload)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  target_link_libraries(${target} PRIVATE parorch_warnings)
  target_link_options(${target} PRIVATE LINKER:--as-needed)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ PARORCH_HAS_STATIC_LIBSTDCXX)
  if(PARORCH_HAS_STATIC_LIBSTDCXX)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION ${folder})
endfunction()

# parorch_tests(FOLDER [LIBRARY...]): the doctest cases in tests/FOLDER as one CTest program.
# It runs in the source root, and finds the other programs beside itself.
function(parorch_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test-${folder} ${sources})
  parorch_unity(test-${folder})
  target_link_libraries(test-${folder} PRIVATE parorch_test_support ${ARGN})
  add_test(NAME ${folder} COMMAND test-${folder} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${folder} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()
