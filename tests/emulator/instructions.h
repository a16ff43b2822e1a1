// Models of PTX instructions, after NVIDIA's PTX manual. Asynchronous ones end as late as they may.
#pragma once

#include <cstring>
#include <map>

#include "memory.h"

namespace emulator {

struct Copy { char *target; const char *source; int bytes; unsigned group; };

// What wgmma needs to know of a word on a thread's stack, which stands for a register.
struct Register {
  unsigned touched = 0;  // The number of wgmma.fences before its last ordinary access.
  unsigned short in_flight = 0;
  bool is_pinned = true;
};

struct ThreadState {
  std::deque<Copy> copies;
  unsigned copy_groups = 0, wgmma_fences = 0;
  std::vector<Register> registers;  // From the top of the stack down.
};

struct Wgmma {
  int n;
  Type type;
  std::vector<float *> sums;  // By lane, and then by register.
  std::vector<unsigned *> a;  // Likewise, if that factor is in registers.
  Word a_descriptor, b_descriptor;
  bool a_transposed, b_transposed, adds;
  unsigned group;
};

struct WarpState {
  Meeting meeting;
  std::deque<Wgmma> wgmmas;
  unsigned wgmma_groups = 0;
};

// The 128 bytes that device.py packs.
struct TensorMap {
  const char *address;
  Word strides[5];
  int rank, element_bytes, swizzle, extents[5], box[5];
};

struct BoxCopy { unsigned target; TensorMap map; int corner[5]; };

struct Mbarrier {
  int agent, arrivals, missing;
  long bytes = 0;
  unsigned phase = 0;
  Clocks gathered, published;
  std::deque<BoxCopy> copies;
  std::vector<Thread *> waiting;
};

struct BlockState {
  std::vector<ThreadState> threads;
  std::vector<WarpState> warps;
  Meeting barriers[16];
  std::map<unsigned, Mbarrier> mbarriers;
};
inline BlockState block;

inline ThreadState &own() { return block.threads[self->number]; }

// Runs `action` once for the warp, on each lane's operands. This orders no memory accesses.
template <class Operands, class Action>
void with_warp(const char *name, Operands &operands, Action action) {
  Meeting &meeting = block.warps[warp()].meeting;
  meeting.attend(name, name, WARP, &operands, [&] {
    Operands *lanes[WARP];
    for (Thread *each : meeting.arrived) lanes[each->number % WARP] = (Operands *)each->operands;
    action(lanes);
  });
}

// Barriers, shuffles and fences

void bar_sync(int number, int count) {
  Meeting &meeting = block.barriers[number];
  if (count % WARP) fail("bar.sync counts whole warps");
  meeting.attend("a barrier", __builtin_return_address(0), count ? count : threads.size(), nullptr,
                 [&] { meeting.pool_knowledge(); });
}

void bar_warp_sync() {
  int nothing;
  with_warp("__syncwarp", nothing, [](int **) { block.warps[warp()].meeting.pool_knowledge(); });
}

Word shfl_bfly(Word value, int distance) {
  struct Operands { Word value; int distance; Word result; } operands{value, distance, 0};
  with_warp("a shuffle", operands, [](Operands **lanes) {
    for (int at = 0; at < WARP; ++at)
      lanes[at]->result = lanes[(at ^ lanes[at]->distance) % WARP]->value;
  });
  return operands.result;
}

void fence_proxy_async() {
  Clocks &clocks = learn();
  clocks.seen[self->number] = self->time++;
  clocks.fenced = clocks.seen;
}

// Conversions

template <class To, class From> To bits_as(From value) { return __builtin_bit_cast(To, value); }

float cvt_from_f16(unsigned short bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (int at = 0; at < 1 << 16; ++at) values[at] = bits_as<_Float16, unsigned short>(at);
    return values;
  }();
  return table[bits];
}

unsigned short cvt_to_f16(float value) {
  return value != value ? 0x7fff : bits_as<unsigned short, _Float16>(value);
}

unsigned short cvt_to_bf16(float value) {
  const unsigned bits = bits_as<unsigned>(value), kept = bits >> 16, lost = bits & 0xffff;
  return value != value ? 0x7fff : kept + (lost > 0x8000 || (lost == 0x8000 && kept % 2));
}

unsigned prmt(unsigned low, unsigned high, unsigned selector) {
  if (selector & 0x8888) fail("prmt's replicated signs have no model");
  unsigned result = 0;
  for (int at = 0; at < 4; ++at)
    result |= (((Word)high << 32 | low) >> 8*(selector >> 4*at & 7) & 255) << 8*at;
  return result;
}

float ex2_ftz(float power) { return power < -126 ? 0 : __builtin_exp2f(power); }

float max_nan(float a, float b) { return a > b || a != a ? a : b; }

void setmaxnreg(int count) {
  if (count % 8 || count < 24 || count > 256) fail("setmaxnreg cannot take %d", count);
  if ((warp()/4 + 1)*4*WARP > (int)threads.size()) fail("setmaxnreg needs a whole warpgroup");
  with_warp("setmaxnreg", count, [](int **) {});
}

inline int elements_per_register(Type type) { return type >= e4m3 ? 4 : type <= bf16 ? 2 : 1; }

inline double element_of(Word bits, Type type, int element) {
  const unsigned short half = bits >> 16*element;
  const unsigned char byte = bits >> 8*element;
  if (type == s8) return (signed char)byte;
  if (type == e5m2) return cvt_from_f16(byte << 8);
  if (type == e4m3 && (byte & 0x7f) == 0x7f) return __builtin_nan("");
  if (type == e4m3) return 256*cvt_from_f16((byte & 0x80) << 8 | (byte & 0x7f) << 7);
  if (type == f16) return cvt_from_f16(half);
  if (type == bf16) return bits_as<float, unsigned>(half << 16);
  return type == tf32 ? bits_as<float, unsigned>(bits & 0xffffe000) : bits_as<double>(bits);
}

unsigned fma_pair(Type type, unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int at) -> unsigned {
    const float sum = element_of(a, type, at)*element_of(b, type, at) + element_of(c, type, at);
    return type == f16 ? cvt_to_f16(sum) : cvt_to_bf16(sum);
  };
  return half(0) | half(1) << 16;
}

inline void add_to(void *cell, double sum, Type type, bool adds = true) {
  if (type == f64) *(double *)cell += sum;
  else if (type == s8) *(unsigned *)cell = (adds ? *(unsigned *)cell : 0) + (int)sum;
  else *(float *)cell = adds ? *(float *)cell + sum : sum;
}

// cp.async

void cp_async(unsigned target, size_t source, int bytes) {
  require_aligned(target | source, bytes, "cp.async");
  const Copy copy{kg_shared + target, (const char *)source, bytes, own().copy_groups + 1};
  const Event event{block_number, copy.group, (unsigned short)copy_agent(), GENERIC};
  note(READ, copy.source, bytes, event);
  note(WRITE, copy.target, bytes, event);
  memset(copy.target, POISON, bytes);
  own().copies.push_back(copy);
}

void cp_async_commit_group() { ++own().copy_groups; }

void cp_async_wait_group(int pending) {
  std::deque<Copy> &copies = own().copies;
  const int done = own().copy_groups - pending;
  if (copies.empty() || (int)copies[0].group > done) return;
  for (; !copies.empty() && (int)copies[0].group <= done; copies.pop_front())
    memcpy(copies[0].target, copies[0].source, copies[0].bytes);
  learn().seen[copy_agent()] = done;
}

// ldmatrix and mma. A lane's group is lane/4, and its place in the group lane%4.

void ldmatrix(bool transposed, const Registers &targets, unsigned row) {
  struct Operands { const Registers &targets; unsigned row; } operands{targets, row};
  with_warp("ldmatrix", operands, [&](Operands **lanes) {
    Thread *const last = self, *const first = self - lane();
    for (int matrix = 0; matrix < targets.count; ++matrix)
      for (int at = 0; at < WARP; ++at) {
        self = first + at;
        for (int half = 0; half < 2; ++half) {
          int line = at/4, column = 2*(at % 4) + half;
          if (transposed) std::swap(line, column);
          const unsigned start = lanes[8*matrix + line]->row;
          require_aligned(start, 16, "a row of ldmatrix");
          note(READ, kg_shared + start + 2*column, 2, now());
          memcpy((char *)lanes[at]->targets.at[matrix] + 2*half, kg_shared + start + 2*column, 2);
        }
      }
    self = last;
  });
}

// Puts one register of a fragment of A (`row_halves` is m/8) or of B (1) into `matrix[.][k]`.
inline void unpack(double (*matrix)[32], int row_halves, Type type, int at, int number, Word bits) {
  const int packed = elements_per_register(type);
  const int row = at/4 + 8*(number % row_halves), k = packed*(4*(number/row_halves) + at % 4);
  for (int element = 0; element < packed; ++element)
    matrix[row][k + element] = element_of(bits, type, element);
}

void mma(int m, int k, Type type, const Registers &d, const Word *a, const Word *b) {
  struct Operands { const Registers &d; const Word *a, *b; } operands{d, a, b};
  with_warp("mma", operands, [&](Operands **lanes) {
    double left[16][32], right[8][32];
    const int b_registers = k/4/elements_per_register(type);
    for (int at = 0; at < WARP; ++at) {
      for (int number = 0; number < m/8*b_registers; ++number)
        unpack(left, m/8, type, at, number, lanes[at]->a[number]);
      for (int number = 0; number < b_registers; ++number)
        unpack(right, 1, type, at, number, lanes[at]->b[number]);
    }
    for (int at = 0; at < WARP; ++at)
      for (int number = 0; number < m/4; ++number) {
        const int row = at/4 + 8*(number/2), column = 2*(at % 4) + number % 2;
        double sum = 0;
        for (int step = 0; step < k; ++step) sum += left[row][step]*right[column][step];
        add_to((void *)lanes[at]->d.at[number], sum, type);
      }
  });
}

// wgmma. Each warp multiplies its own 16 rows, when it waits for them.

inline Register &register_at(const Thread &thread, const void *address) {
  const size_t depth = thread.stack + STACK_BYTES - 1 - (const char *)address;
  if (depth >= STACK_BYTES) fail("an operand of wgmma is not in a register");
  std::vector<Register> &registers = block.threads[thread.number].registers;
  if (depth/4 >= registers.size()) registers.resize(depth/4 + 1);
  return registers[depth/4];
}

inline void note_register(const char *address, size_t bytes) {
  for (size_t at = 0; own().wgmma_fences && at < bytes; at += 4) {
    Register &word = register_at(*self, address + at);
    if (word.in_flight) fail("race: a register is used while a wgmma has it");
    if (!word.is_pinned)
      fail("no register fence: a compiler may move this use of a wgmma's sum above its wait");
    word.touched = own().wgmma_fences;
  }
}

void pin_register(const void *address) {
  Register &word = register_at(*self, address);
  if (!word.in_flight) word.is_pinned = true;
}

// Shared memory is swizzled by its address: bits 7 to 9 flip bits 4 to 6, or the lower of them.
inline unsigned swizzled(unsigned address, int width) {
  return width ? address ^ (address >> 7 & (width/16 - 1)) << 4 : address;
}

// The address of an element, by its row of A or column of B, and its k in steps of two bytes.
inline const char *described(Word descriptor, bool transposed, int line, int k) {
  const unsigned start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
                 stride = (descriptor >> 32 & 0x3fff) << 4, mode = descriptor >> 62;
  if (!mode || descriptor >> 49 & 7) fail("only swizzled descriptors with no offset have a model");
  const int width = 256 >> mode;
  const unsigned offset = transposed
      ? 2*line/width*leading + 2*line % width + k/8*stride + k % 8*width
      : line/8*stride + line % 8*width + 2*k;
  return kg_shared + swizzled(start + offset, width);
}

inline void note_factor(Word descriptor, bool transposed, int lines, const Event &event) {
  for (int line = 0; line < lines; line += transposed ? 8 : 1)
    for (int k = 0; k < 16; k += transposed ? 1 : 8)
      note(READ, described(descriptor, transposed, line, k), 16, event);
}

void wgmma_fence() {
  ++own().wgmma_fences;
  int nothing;
  with_warp("wgmma.fence", nothing, [](int **) {});
}

void wgmma(int n, Type type, const Registers &d, const Registers &a, Word a_descriptor,
           Word b_descriptor, bool a_transposed, bool b_transposed, bool adds) {
  if (d.count != n/2) fail("this wgmma has %d sums, not %d", n/2, d.count);
  if ((warp()/4 + 1)*4*WARP > (int)threads.size()) fail("wgmma needs a whole warpgroup");
  for (const Registers *registers : {&d, &a})
    for (int at = 0; at < registers->count; ++at)
      if (register_at(*self, registers->at[at]).touched == own().wgmma_fences)
        fail("no wgmma.fence between an ordinary use of a register and this wgmma");
  for (int at = 0; at < a.count; ++at) ++register_at(*self, a.at[at]).in_flight;
  for (int at = 0; at < d.count; ++at) {
    Register &word = register_at(*self, d.at[at]);
    ++word.in_flight;
    word.is_pinned = false;
  }
  struct Operands { const Registers &d, &a; Word descriptors[2]; };
  Operands operands{d, a, {a_descriptor, b_descriptor}};
  with_warp("wgmma", operands, [&](Operands **lanes) {
    WarpState &state = block.warps[warp()];
    Wgmma started{n, type, {}, {}, a_descriptor, b_descriptor, a_transposed, b_transposed, adds,
                  state.wgmma_groups + 1};
    for (int at = 0; at < WARP; ++at) {
      if (memcmp(lanes[at]->descriptors, operands.descriptors, sizeof operands.descriptors))
        fail("the lanes of a wgmma have different descriptors");
      for (int number = 0; number < d.count; ++number)
        started.sums.push_back((float *)lanes[at]->d.at[number]);
      for (int number = 0; number < a.count; ++number)
        started.a.push_back((unsigned *)lanes[at]->a.at[number]);
    }
    const Event event{block_number, started.group, (unsigned short)wgmma_agent(), ASYNC};
    if (!a.count) note_factor(a_descriptor, a_transposed, 64, event);
    note_factor(b_descriptor, b_transposed, n, event);
    state.wgmmas.push_back(std::move(started));
  });
}

void wgmma_commit_group() {
  int nothing;
  with_warp("wgmma.commit_group", nothing, [](int **) { ++block.warps[warp()].wgmma_groups; });
}

inline void finish(const Wgmma &started) {
  const int in_two_bytes = elements_per_register(started.type)/2, depth = 16*in_two_bytes;
  auto element = [&](Word descriptor, bool transposed, int line, int k) {
    const char *address = described(descriptor, transposed, line, k/in_two_bytes);
    return (float)element_of(*(const unsigned short *)address, started.type, k % in_two_bytes);
  };
  static float left[16][32], right[256][32];
  double held[16][32];
  for (size_t word = 0; word < started.a.size(); ++word) {
    unpack(held, 2, started.type, word/4, word % 4, *started.a[word]);
    --register_at(threads[warp()*WARP + word/4], started.a[word]).in_flight;
  }
  for (int k = 0; k < depth; ++k) {
    for (int row = 0; row < 16; ++row)
      left[row][k] = started.a.empty()
          ? element(started.a_descriptor, started.a_transposed, warp() % 4*16 + row, k)
          : held[row][k];
    for (int column = 0; column < started.n; ++column)
      right[column][k] = element(started.b_descriptor, started.b_transposed, column, k);
  }
  for (int at = 0; at < WARP; ++at)
    for (int number = 0; number < started.n/2; ++number) {
      const int row = at/4 + number/2 % 2*8, column = number/4*8 + at % 4*2 + number % 2;
      float sum = 0, *cell = started.sums[at*started.n/2 + number];
      for (int k = 0; k < depth; ++k) sum += left[row][k]*right[column][k];
      add_to(cell, sum, started.type, started.adds);
      --register_at(threads[warp()*WARP + at], cell).in_flight;
    }
}

void wgmma_wait_group(int pending) {
  WarpState &state = block.warps[warp()];
  with_warp("wgmma.wait_group", pending, [&](int **) {
    std::deque<Wgmma> &wgmmas = state.wgmmas;
    const int done = state.wgmma_groups - pending;
    for (; !wgmmas.empty() && (int)wgmmas[0].group <= done; wgmmas.pop_front()) finish(wgmmas[0]);
  });
  unsigned &seen = learn().seen[wgmma_agent()];
  seen = std::max<int>(seen, state.wgmma_groups - pending);
}

// mbarriers and TMA

inline Mbarrier &mbarrier_at(unsigned address) {
  const auto entry = block.mbarriers.find(address);
  if (entry == block.mbarriers.end()) fail("an mbarrier is used before mbarrier.init");
  note(ATOMIC, kg_shared + address, 8, now());
  return entry->second;
}

inline void wake(Mbarrier &mbarrier) {
  ready.insert(ready.end(), mbarrier.waiting.begin(), mbarrier.waiting.end());
  mbarrier.waiting.clear();
}

inline void complete_phase_if_due(Mbarrier &mbarrier) {
  if (mbarrier.missing || mbarrier.bytes) return;
  if (!mbarrier.copies.empty()) fail("an mbarrier expects fewer bytes than TMA copies");
  mbarrier.missing = mbarrier.arrivals;
  mbarrier.gathered.seen[mbarrier.agent] = ++mbarrier.phase;
  mbarrier.published = mbarrier.gathered;
}

void mbarrier_init(unsigned address, int arrivals) {
  require_aligned(address, 8, "an mbarrier");
  note(WRITE, kg_shared + address, 8, now());
  if (block.mbarriers.size() == MOST_MBARRIERS) fail("the emulator has no room for more mbarriers");
  const std::vector<unsigned> zeros(self->knows->seen.size());
  Mbarrier fresh{tma_agent(block.mbarriers.size()), arrivals, arrivals};
  fresh.gathered = fresh.published = {zeros, zeros};
  block.mbarriers[address] = fresh;
}

void mbarrier_arrive(unsigned address, int expected_bytes) {
  Mbarrier &mbarrier = mbarrier_at(address);
  if (!mbarrier.missing--) fail("an mbarrier gets more arrivals than a phase takes");
  mbarrier.bytes += expected_bytes;
  merge(mbarrier.gathered, *self->knows);
  mbarrier.gathered.seen[self->number] = self->time++;
  complete_phase_if_due(mbarrier);
  if (!mbarrier.missing || mbarrier.missing == mbarrier.arrivals) wake(mbarrier);
}

inline int box_bytes(const TensorMap &map) {
  int bytes = map.element_bytes;
  for (int axis = 0; axis < map.rank; ++axis) bytes *= map.box[axis];
  return bytes;
}

inline void land(const BoxCopy &copy) {
  const TensorMap &map = copy.map;
  for (int at = 0; at < box_bytes(map); at += map.element_bytes) {
    const char *source = map.address;
    bool is_inside = true;
    for (int axis = 0, rest = at/map.element_bytes; axis < map.rank; rest /= map.box[axis++]) {
      const long coordinate = (long)copy.corner[axis] + rest % map.box[axis];
      is_inside &= 0 <= coordinate && coordinate < map.extents[axis];
      source += coordinate*map.strides[axis];
    }
    char *target = kg_shared + swizzled(copy.target + at, map.swizzle);
    if (is_inside) check_bounds(source, map.element_bytes);
    if (is_inside) memcpy(target, source, map.element_bytes);
    else memset(target, 0, map.element_bytes);
  }
}

void mbarrier_wait(unsigned address, unsigned parity) {
  Mbarrier &mbarrier = mbarrier_at(address);
  while (mbarrier.phase % 2 == parity) {
    if (mbarrier.missing || mbarrier.copies.empty()) {
      mbarrier.waiting.push_back(self);
      sleep("an mbarrier");
      continue;
    }
    land(mbarrier.copies[0]);
    mbarrier.bytes -= box_bytes(mbarrier.copies[0].map);
    mbarrier.copies.pop_front();
    complete_phase_if_due(mbarrier);
  }
  merge(learn(), mbarrier.published);
}

void cp_async_bulk_tensor(unsigned target, const void *map, int rank, const int *corner,
                          unsigned address) {
  Mbarrier &mbarrier = mbarrier_at(address);
  BoxCopy copy{target, *(const TensorMap *)map, {}};
  std::copy(corner, corner + rank, copy.corner);
  if (rank != copy.map.rank) fail("a copy of rank %d has a map of rank %d", rank, copy.map.rank);
  require_aligned(target, 128, "the target of TMA");
  require_aligned(corner[0]*copy.map.element_bytes, 16, "the corner of TMA's box");
  const Event event{block_number, mbarrier.phase + 1, (unsigned short)mbarrier.agent, ASYNC};
  note(ATOMIC, kg_shared + address, 8, event);
  note(WRITE, kg_shared + target, box_bytes(copy.map), event);
  memset(kg_shared + target, POISON, box_bytes(copy.map));
  mbarrier.copies.push_back(copy);
  wake(mbarrier);
}

}
