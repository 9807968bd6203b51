#include "amx/emulator.hpp"

#include <immintrin.h>
#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace splitfuse::test::amx {
namespace {

constinit thread_local Registers this_thread;
constinit thread_local Counts executed;
Fault planted = Fault::kNone;
bool is_started = false;

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "AMX emulator: %s\n", rule);
  std::abort();
}

/// With a three-byte VEX prefix, as every AMX instruction has.
struct Instruction {
  enum Prefix : uint8_t { kNone, k66, kF3, kF2 };

  static bool is_at(const uint8_t* code) {
    return code[0] == 0xC4 && (code[1] & 0x1F) == 2 && (code[2] & 0x84) == 0 &&
           (code[3] == 0x49 || code[3] == 0x4B || code[3] == 0x5C || code[3] == 0x5E);
  }

  Instruction(const uint8_t* code, const greg_t* saved)
      : opcode(code[3]),
        prefix(static_cast<Prefix>(code[2] & 3)),
        has_memory(code[4] < 0xC0),
        reg((code[4] >> 3 & 7) | (~code[1] >> 4 & 8)),
        rm((code[4] & 7) | (~code[1] >> 2 & 8)),
        vvvv(~code[2] >> 3 & 15),
        end(code + 5) {
    if (!has_memory) return;
    constexpr int kPlaces[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
    const int mod = code[4] >> 6;
    int base_register = rm;
    has_index_byte = rm % 8 == 4;
    if (has_index_byte) {
      const uint8_t sib = *end++;
      const int index_register = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      if (index_register != 4) index = saved[kPlaces[index_register]] * (1 << (sib >> 6));
      base_register = (sib & 7) | (rm & 8);
    }
    const bool has_base = mod != 0 || base_register % 8 != 5;
    if (mod == 1) base = take<int8_t>();
    if (mod == 2 || !has_base) base = take<int32_t>();
    if (has_base) base += saved[kPlaces[base_register]];
    if (!has_base && !has_index_byte) base += reinterpret_cast<int64_t>(end);
  }

  template <class Displacement>
  int64_t take() {
    Displacement number = 0;
    std::memcpy(&number, end, sizeof(number));
    end += sizeof(number);
    return number;
  }

  /// For a tile, the index is the stride of its lines.
  [[nodiscard]] uint8_t* address(int64_t line = 1) const {
    return reinterpret_cast<uint8_t*>(base + line * index);
  }

  uint8_t opcode;
  Prefix prefix;
  bool has_memory;
  bool has_index_byte = false;
  int reg, rm, vvvv;
  const uint8_t* end;
  int64_t base = 0, index = 0;
};

struct Tile {
  explicit Tile(int number) {
    require(number < 8 && this_thread.shapes.num_lines[number] != 0, "the tile is not configured");
    lines = this_thread.tiles[number];
    num_lines = this_thread.shapes.num_lines[number];
    line_bytes = this_thread.shapes.line_bytes[number];
    require(line_bytes % 4 == 0, "a tile's lines must be whole words");
  }

  void clear() const { std::memset(lines, 0, sizeof(this_thread.tiles[0])); }

  uint8_t (*lines)[64];
  int num_lines;
  int line_bytes;
};

void configure(const uint8_t* source) {
  Shapes shapes;
  std::memcpy(&shapes, source, sizeof(shapes));
  this_thread = {};
  if (shapes.palette == 0) return;
  require(shapes.palette == 1 && shapes.start_line == 0 &&
              std::ranges::count(shapes.reserved, 0) == sizeof(shapes.reserved),
          "the configuration has a bad header");
  for (int tile = 0; tile < 16; ++tile) {
    require(shapes.line_bytes[tile] <= (tile < 8 ? 64 : 0) && shapes.num_lines[tile] <= 16 &&
                (shapes.line_bytes[tile] == 0) == (shapes.num_lines[tile] == 0),
            "the configuration has a bad shape");
  }
  this_thread.shapes = shapes;
}

void manage(const Instruction& code) {
  if (code.prefix == Instruction::kF2 && !code.has_memory) return Tile(code.reg).clear();
  require(code.reg == 0, "unknown encoding");
  if (code.prefix == Instruction::kNone && code.has_memory) return configure(code.address());
  if (code.prefix == Instruction::k66 && code.has_memory) {
    std::memcpy(code.address(), &this_thread.shapes, sizeof(Shapes));
    return;
  }
  require(code.prefix == Instruction::kNone && code.rm == 0, "unknown encoding");
  this_thread = {};
}

void move(const Instruction& code) {
  require(code.has_index_byte && code.prefix != Instruction::kNone, "unknown encoding");
  const Tile tile(code.reg);
  const bool stores = code.prefix == Instruction::kF3;
  ++(stores ? executed.stores : executed.loads);
  if (!stores) tile.clear();
  for (int line = 0; line < tile.num_lines; ++line) {
    std::memcpy(stores ? code.address(line) : tile.lines[line],
                stores ? tile.lines[line] : code.address(line), tile.line_bytes);
  }
}

/// Even and odd products are summed apart, then together, and then into the tile. Subnormal numbers
/// are zero.
[[gnu::target("avx512f")]] void multiply_bf16(Tile sums, Tile a, Tile b) {
  _mm_setcsr(0x9FC0);  // The return from the handler restores it.
  using Words = uint32_t __attribute__((vector_size(64)));
  const auto kept = static_cast<__mmask16>((1 << sums.line_bytes / 4) - 1);
  for (int line = 0; line < sums.num_lines; ++line) {
    __m512 even{};
    __m512 odd{};
    for (int step = 0; step < b.num_lines; ++step) {
      uint32_t word = 0;
      std::memcpy(&word, a.lines[line] + 4 * step, 4);
      if (planted == Fault::kSwappedPairs) word = word << 16 | word >> 16;
      const Words left = Words{} + word;
      const auto right = Words(_mm512_loadu_si512(b.lines[step]));
      even = _mm512_fmadd_ps(__m512(left << 16), __m512(right << 16), even);
      odd = _mm512_fmadd_ps(__m512(left & 0xFFFF0000), __m512(right & 0xFFFF0000), odd);
    }
    _mm512_mask_storeu_ps(sums.lines[line], kept, _mm512_loadu_ps(sums.lines[line]) + (even + odd));
  }
}

template <class Left, class Right>
[[gnu::target("avx512f")]] void multiply_int8(Tile sums, Tile a, Tile b) {
  using Words = uint32_t __attribute__((vector_size(64)));
  using Signed = int32_t __attribute__((vector_size(64)));
  const auto kept = static_cast<__mmask16>((1 << sums.line_bytes / 4) - 1);
  for (int line = 0; line < sums.num_lines; ++line) {
    auto sum = Words(_mm512_loadu_si512(sums.lines[line]));
    for (int byte = 0; byte < a.line_bytes; ++byte) {
      const Words top = Words(_mm512_loadu_si512(b.lines[byte / 4])) << (24 - byte % 4 * 8);
      const Words right = std::is_signed_v<Right> ? Words(Signed(top) >> 24) : top >> 24;
      sum += right * static_cast<uint32_t>(int{static_cast<Left>(a.lines[line][byte])});
    }
    _mm512_mask_storeu_epi32(sums.lines[line], kept, __m512i(sum));
  }
}

void multiply(const Instruction& code) {
  require(!code.has_memory && (code.opcode == 0x5E || code.prefix == Instruction::kF3),
          "unknown encoding");
  require(code.reg != code.rm && code.reg != code.vvvv && code.rm != code.vvvv,
          "a product needs three tiles");
  const Tile sums(code.reg);
  const Tile a(code.rm);
  const Tile b(code.vvvv);
  require(sums.num_lines == a.num_lines && a.line_bytes == 4 * b.num_lines &&
              sums.line_bytes == b.line_bytes,
          "the shapes of a product do not match");
  ++(code.opcode == 0x5C ? executed.bf16_products : executed.int8_products);
  if (code.opcode == 0x5C) return multiply_bf16(sums, a, b);
  constexpr void (*kByPrefix[])(Tile, Tile, Tile) = {
      multiply_int8<uint8_t, uint8_t>, multiply_int8<uint8_t, int8_t>,
      multiply_int8<int8_t, uint8_t>, multiply_int8<int8_t, int8_t>};
  kByPrefix[planted == Fault::kSignedBytes ? Instruction::kF2 : code.prefix](sums, a, b);
}

/// A trap takes microseconds, so one serves a whole run of instructions.
void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* saved = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* next = reinterpret_cast<const uint8_t*>(saved[REG_RIP]);
  require(Instruction::is_at(next), "an illegal instruction that is not AMX's");
  do {
    const Instruction code(next, saved);
    require(code.opcode > 0x4B || code.vvvv == 0, "unknown encoding");
    (code.opcode == 0x49 ? manage : code.opcode == 0x4B ? move : multiply)(code);
    next = code.end;
  } while (Instruction::is_at(next));
  saved[REG_RIP] = reinterpret_cast<greg_t>(next);
}

}  // namespace

void start_emulator() {
  struct sigaction action {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigfillset(&action.sa_mask);  // No signal comes in the middle of an instruction.
  is_started = sigaction(SIGILL, &action, nullptr) == 0;
}

bool is_emulated() { return is_started; }
Registers& registers() { return this_thread; }
Counts& counts() { return executed; }
void plant(Fault fault) { planted = fault; }

}  // namespace splitfuse::test::amx
