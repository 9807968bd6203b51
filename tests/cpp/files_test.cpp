// Saving and loading in C++ and in C. The Python tests try the damaged files.

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "splitfuse.h"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

class Files : public testing::Test {
 protected:
  Files() {
    std::vector<float> rows(kSlots * kDim);
    for (size_t index = 0; index < rows.size(); ++index) rows[index] = index * 37 % 101;
    const ConstView view(rows.data(), {kSlots, 1, kDim});
    cache_.write(view, view, consecutive({kSlots}));
  }
  void TearDown() override { unlink(path_.c_str()); }

  /// The keys and then the values of one page.
  static std::vector<float> page_of(const KVCache& cache, int64_t page) {
    std::vector<float> rows(4 * kDim);
    const std::vector slots{2 * page, 2 * page + 1};
    cache.read(slots, {rows.data(), {2, 1, kDim}}, {&rows[2 * kDim], {2, 1, kDim}});
    return rows;
  }

  static constexpr int64_t kSlots = 6;
  static constexpr int64_t kDim = 32;
  const std::string path_ = testing::TempDir() + "splitfuse-" + std::to_string(getpid());
  KVCache cache_{kSlots / 2, 2, 1, kDim, "int8", {.value_dtype = "int4", .rotate = true}};
};

TEST_F(Files, KeepTheBitsOfTheListedPages) {
  const std::vector pages{2, 0};
  cache_.save(path_, pages);
  const KVCache loaded = KVCache::load(std::filesystem::path(path_));
  EXPECT_EQ(loaded.geometry().num_pages, 2);
  EXPECT_EQ(page_of(loaded, 0), page_of(cache_, 2));
  EXPECT_EQ(page_of(loaded, 1), page_of(cache_, 0));
}

TEST_F(Files, WithoutTheirLastByteChangeNoPageOfTheTarget) {
  const std::vector<float> before = page_of(cache_, 1);
  KVCache(1, 1, 1, 1, DType::kFloat32).save(path_);
  std::filesystem::resize_file(path_, std::filesystem::file_size(path_) - 1);
  EXPECT_TRUE(refuses([&] { cache_ = KVCache::load(path_); }, {path_, "cut short"}));
  EXPECT_EQ(page_of(cache_, 1), before);
  EXPECT_TRUE(refuses<std::system_error>([&] { cache_.save(path_ + "/x"); }, {"save", path_}));
}

TEST_F(Files, WorkFromC) {
  splitfuse_kv_cache* loaded = nullptr;
  EXPECT_EQ(splitfuse_kv_cache_load(path_.c_str(), &loaded), SPLITFUSE_SYSTEM_ERROR);
  EXPECT_EQ(errno, ENOENT);
  EXPECT_EQ(splitfuse_kv_cache_load(nullptr, &loaded), SPLITFUSE_ERROR);
  EXPECT_EQ(loaded, nullptr);

  cache_.save(path_);
  ASSERT_EQ(splitfuse_kv_cache_load(path_.c_str(), &loaded), SPLITFUSE_OK);
  const int64_t page = 1;
  const splitfuse_view pages = splitfuse_dense_view(&page, SPLITFUSE_INT64, 1, &page);
  EXPECT_EQ(splitfuse_kv_cache_save(loaded, path_.c_str(), &pages), SPLITFUSE_OK);
  EXPECT_EQ(page_of(KVCache::load(path_), 0), page_of(cache_, 1));
  EXPECT_EQ(splitfuse_kv_cache_save(loaded, path_.c_str(), nullptr), SPLITFUSE_OK);
  EXPECT_EQ(KVCache::load(path_).geometry(), cache_.geometry());
  splitfuse_kv_cache_destroy(loaded);
}

}  // namespace
}  // namespace splitfuse::test
