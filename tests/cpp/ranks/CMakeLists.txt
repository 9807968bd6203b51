# The same tests run twice: with ranks on threads, and with processes under MPI.
add_library(splitfuse_rank_tests OBJECT
  attention_test.cpp failure_test.cpp ranks.cpp rows_test.cpp sparse_test.cpp traffic_test.cpp
  trial.cpp)
target_link_libraries(splitfuse_rank_tests PUBLIC splitfuse_test_support GTest::gtest)
target_compile_options(splitfuse_rank_tests PRIVATE -O0)

# Allocations are counted on threads only, since MPI has its own.
add_executable(splitfuse_thread_rank_tests steady_state_test.cpp threads.cpp)
target_link_libraries(splitfuse_thread_rank_tests PRIVATE splitfuse_rank_tests Threads::Threads)
add_test(NAME splitfuse_thread_rank_tests COMMAND splitfuse_thread_rank_tests --gtest_brief=1)

if(SPLITFUSE_WITH_MPI)
  add_executable(splitfuse_mpi_rank_tests mpi.cpp)
  target_link_libraries(splitfuse_mpi_rank_tests PRIVATE splitfuse_rank_tests splitfuse::mpi)
  splitfuse_add_mpi_test(splitfuse_mpi_rank_tests 8 --gtest_brief=1)
endif()
