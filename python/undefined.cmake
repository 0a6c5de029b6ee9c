# Until the library defines every function that it declares, calling a missing one raises an error.
set(missing ${CMAKE_CURRENT_BINARY_DIR}/missing.ld)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/missing.cpp "#include <stdexcept>\nextern \"C\" void plait_missing() { throw std::logic_error(\"not defined yet\"); }\n")
target_sources(plait_python_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/missing.cpp)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/missing.sh "nm $1 CMakeFiles/plait_python_core.dir/Unity/*.o 2>/dev/null | awk '$1==\"U\" && $2 ~ /^_ZNK?5plait/ {u[$2]} NF==3 {d[$3]} END {for (s in u) if (!(s in d)) print \"HIDDEN(\" s \" = plait_missing);\"}' > ${missing}\n")
add_custom_command(TARGET plait_python_core PRE_LINK COMMAND sh missing.sh $<TARGET_FILE:plait> WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_options(plait_python_core PRIVATE ${missing})
