# What `cmake --install`, CPack's tarball and the wheel hold. Every path in that tree is relative, so it works
# wherever it is put.

set(shared share/parorch)
set(folders sweeps slurm hardware stacks examples schemas)
foreach(folder ${folders})
  install(DIRECTORY ${folder} DESTINATION ${shared} USE_SOURCE_PERMISSIONS
    PATTERN __pycache__ EXCLUDE)
endforeach()
# The build tree has them in the same place.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${shared})
foreach(folder ${folders} scripts)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/${shared}/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/worker/python ${PROJECT_BINARY_DIR}/${shared}/python SYMBOLIC)
install(DIRECTORY worker/python DESTINATION ${shared} PATTERN __pycache__ EXCLUDE)
install(PROGRAMS scripts/make_tokens.py DESTINATION ${shared}/scripts)
install(DIRECTORY scripts/tokenizing DESTINATION ${shared}/scripts PATTERN __pycache__ EXCLUDE)
install(FILES README.md LICENSE DESTINATION share/doc/parorch)
install(DIRECTORY docs DESTINATION share/doc/parorch)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/doc/parorch)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/docs ${PROJECT_BINARY_DIR}/share/doc/parorch/docs SYMBOLIC)
install(FILES scripts/completions/parorch.bash DESTINATION share/bash-completion/completions
  RENAME parorch)
install(FILES scripts/completions/_parorch DESTINATION share/zsh/site-functions)
install(FILES scripts/completions/parorch.fish DESTINATION share/fish/vendor_completions.d)

foreach(program parorch parorch-fetch parorch-gpus parorch-keeper parorch-worker-cpu
    parorch-worker-cuda)
  if(NOT TARGET ${program})
    continue()
  endif()
  set_target_properties(${program} PROPERTIES INSTALL_RPATH $ORIGIN/../lib/parorch)
  if(program STREQUAL parorch-worker-cuda)
    # NVIDIA's libraries stay where they are. A RUNPATH yields to LD_LIBRARY_PATH, so that a loaded
    # NCCL module still wins.
    set_target_properties(${program} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    target_link_options(${program} PRIVATE LINKER:--enable-new-dtags)
  else()
    # Unlike a RUNPATH, an RPATH also serves the libraries' own libraries.
    target_link_options(${program} PRIVATE LINKER:--disable-new-dtags)
  endif()
  install(TARGETS ${program} RUNTIME_DEPENDENCY_SET libraries DESTINATION bin)
endforeach()

option(PARORCH_BUNDLE "Install the libraries too, but for glibc's and NVIDIA's" ON)
if(PARORCH_BUNDLE)
  install(RUNTIME_DEPENDENCY_SET libraries
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|mvec|dl|rt|pthread|util|resolv)\\.so"
      "^lib(cu[^r]|curand|nccl|nv)"  # Not libcurl.
    # The system's own may be newer where the tree is put, and its drivers and plugins need that.
    POST_EXCLUDE_REGEXES "^/(usr/)?lib.*/lib(stdc\\+\\+|gcc_s)\\.so"
    DESTINATION lib/parorch)
endif()

if(SKBUILD)
  install(DIRECTORY orchestrator/python/ DESTINATION . PATTERN __pycache__ EXCLUDE)
  # A wheel holds no links, and would have each library twice.
  install(CODE [[
    file(GLOB libraries ${CMAKE_INSTALL_PREFIX}/lib/parorch/*.so*)
    foreach(library IN LISTS libraries)
      if(IS_SYMLINK ${library})
        file(REAL_PATH ${library} target)
        file(RENAME ${target} ${library})
      endif()
    endforeach()]])
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_FILE_NAME parorch-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
