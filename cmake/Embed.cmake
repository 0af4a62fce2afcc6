# parorch_embed_text(TARGET FILE...): the target's sources get each file as a string literal with
# #include "NAME.inc", so that an installed program needs no files beside it.
function(parorch_embed_text target)
  set(folder ${PROJECT_BINARY_DIR}/generated)
  foreach(path IN LISTS ARGN)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    cmake_path(GET path FILENAME name)
    file(READ ${path} text)
    file(CONFIGURE OUTPUT ${folder}/${name}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  endforeach()
  target_include_directories(${target} PRIVATE ${folder})
endfunction()
