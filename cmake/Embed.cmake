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

# parorch_embed_profiles(TARGET NAME): likewise NAME/*.json, as the entries of an array in
# "built_in_NAME.inc".
function(parorch_embed_profiles target kind)
  file(GLOB profiles CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${kind}/*.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${profiles})
  set(entries "")
  foreach(profile IN LISTS profiles)
    cmake_path(GET profile STEM name)
    file(READ ${profile} text)
    string(APPEND entries "BuiltIn{\"${name}\", R\"json(${text})json\"},\n")
  endforeach()
  set(folder ${PROJECT_BINARY_DIR}/generated)
  file(CONFIGURE OUTPUT ${folder}/built_in_${kind}.inc CONTENT "@entries@" @ONLY)
  target_include_directories(${target} PRIVATE ${folder})
endfunction()

# parorch_add_families(TARGET FOLDER): the sources in FOLDER, and "families.inc", which names them,
# so that a new model family is one new file.
function(parorch_add_families target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  target_sources(${target} PRIVATE ${sources})
  set(entries "")
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    string(APPEND entries "PARORCH_FAMILY(${name})\n")
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/families.inc CONTENT "@entries@" @ONLY)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/generated)
endfunction()
