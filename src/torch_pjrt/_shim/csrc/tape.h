// The ops that one thread has recorded on one device since the last cut. The GIL guards it.
//
// Storages are mutable, and XLA's values are not. So the tape notes, for each storage, which node
// wrote it last. Two iterations of a loop then give equal keys, whatever their storages were.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "value.h"

namespace torch_pjrt {

// The user's code that recorded a node: the instruction, as looking up its line costs more than recording.
struct Line {
  py::object code;
  int instruction = 0;

  enum Role { kUser, kLibrary, kAutograd };
  static inline py::handle roles;  // by file name

  static Line current() {
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
      const py::handle file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
      auto* known = PyDict_GetItem(roles.ptr(), file.ptr());
      const auto role = known ? PyLong_AsLong(known) : roles[file].cast<long>();
      if (role == kUser) return {std::move(code), PyFrame_GetLasti(raw)};
      if (role == kAutograd) break;
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return {};
  }
};

// A tape's contents, in a form that Python need not look into when it knows the key.
struct Recording {
  struct Entry {
    py::object plan;
    const void* pattern;
    Line line;
    size_t end;  // of its sources
    int phase;
  };
  std::vector<Entry> entries;
  std::vector<int32_t> sources;  // ~i is input i, and n >= 0 is the nth output of any node
  py::list numbers, inputs;

  py::list nodes() const {
    py::list nodes;
    size_t start = 0;
    for (const auto& entry : entries) {
      py::tuple operands(entry.end - start);
      for (size_t i = start; i < entry.end; i++) operands[i - start] = sources[i];
      nodes.append(py::make_tuple(entry.plan, operands, entry.phase));
      start = entry.end;
    }
    return nodes;
  }

  py::object line(size_t position) const {
    const auto& line = entries.at(position).line;
    return line.code ? py::object(py::make_tuple(line.code, line.instruction)) : py::none();
  }

  // Recordings that differ only in their sizes have one key. Patterns are interned, and the graph that is kept under
  // a key keeps them alive, so their addresses name them.
  py::bytes key(const std::vector<int32_t>& outputs) const {
    std::vector<int64_t> words{int64_t(entries.size())};
    words.reserve(1 + 2 * entries.size());
    for (const auto& entry : entries) {
      words.push_back(reinterpret_cast<int64_t>(entry.pattern));
      words.push_back(entry.end << 8 | entry.phase);
    }
    std::string text;
    const auto put = [&](const auto& items) {
      text.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(items[0]));
    };
    put(words), put(sources), put(outputs);
    return py::bytes(text);
  }
};

// Whether the one job that reads the value is the last that ever can.
inline bool is_donatable(const Value& value) { return !value.stored && !value.is_shared && value.readers == 1; }

class Tape {
 public:
  const bool is_private;  // it belongs to a capture: it never runs, and storages do not know of it
  Recording recording;
  std::vector<int64_t> input_storages;  // of a private tape: the id of each input's storage
  int64_t start = 0;  // how many nodes were cut off before
  size_t review_at = SIZE_MAX;
  py::object cut_before = py::none();
  bool has_checks = false;
  bool has_forward_checks = false;  // those of a backward pass only repeat them

  explicit Tape(bool is_private) : is_private(is_private) {}
  Tape(const Tape&) = delete;

  ~Tape() {
    Discards discards;
    for (const auto input : recording.inputs) discards.unread(Value::from(input));
    std::lock_guard<std::mutex> lock(Allocator::instance().mutex);
    for (const auto& [id, source] : written_) {
      if (auto* block = Allocator::instance().alive(id); block && block->writer == this) block->writer = nullptr;
    }
  }

  // Where the storage's latest value comes from, if the tape has used it.
  std::optional<int> find(const Block& block) const {
    if (const auto found = written_.find(block.id); found != written_.end()) return found->second;
    if (const auto found = input_places_.find(block.value); found != input_places_.end()) return ~found->second;
    return {};
  }

  // Whether it has written the storage that holds this value.
  bool has_written(const Value* value) const {
    std::lock_guard<std::mutex> lock(Allocator::instance().mutex);
    return std::any_of(written_.begin(), written_.end(), [&](const auto& entry) {
      const auto* block = Allocator::instance().alive(entry.first);
      return block && block->value == value;
    });
  }

  // No other tape may be the block's writer.
  int source_of(Block& block) {
    if (const auto known = find(block)) return *known;
    if (!block.value) (block.value = Value::make())->stored = true;
    const int place = input_places_.size();
    recording.inputs.append(py::handle(block.value->object()));
    if (is_private) input_storages.push_back(block.id);
    block.value->readers++;
    input_places_.emplace(block.value, place);
    return ~place;
  }

  void append(py::handle plan, const void* pattern, c10::ArrayRef<Block*> operands, c10::ArrayRef<Block*> targets, Line line, int phase) {
    for (auto* block : operands) recording.sources.push_back(source_of(*block));
    recording.entries.push_back({py::reinterpret_borrow<py::object>(plan), pattern, std::move(line), recording.sources.size(), phase});
    for (auto* block : targets) {
      written_[block->id] = produced_++;
      if (!is_private) block->writer = this;
    }
  }

  void forget(Block& block) {
    written_.erase(block.id);
    block.writer = nullptr;
  }

  // The live storages that it has written, each with its source.
  std::vector<std::pair<int, int64_t>> pending() const {
    std::lock_guard<std::mutex> lock(Allocator::instance().mutex);
    return pending_while_locked();
  }

  // Whether the nodes from `position` on read a live tensor that the earlier ones neither read nor made.
  bool meets_new_tensors(size_t position) const {
    const auto first = recording.sources.begin();
    const auto middle = first + (position ? recording.entries.at(position - 1).end : 0);
    const int seen = first == middle ? 0 : std::max(0, -*std::min_element(first, middle));
    for (size_t place = seen; place < recording.inputs.size(); place++) {
      const auto* value = Value::from(recording.inputs[place]);
      if (value->stored && value->type) return true;
    }
    return false;
  }

  // Empties the tape, and gives each live storage that it wrote a value that is yet to be filled. Returns
  // the recording, its key, the sources of those values, the values, and the inputs that nothing else can read.
  py::tuple cut() {
    Discards discards;
    py::list values, donatable;
    Recording taken;  // all Python containers are made first, as a garbage collection can run any code
    std::swap(taken, recording);
    std::vector<int32_t> outputs;
    {
      std::lock_guard<std::mutex> lock(Allocator::instance().mutex);
      for (const auto& [source, id] : pending_while_locked()) {
        auto& block = *Allocator::instance().alive(id);
        discards.unstore(std::exchange(block.value, Value::make()));
        block.value->stored = true;
        block.writer = nullptr;
        outputs.push_back(source);
        values.append(py::handle(block.value->object()));
      }
    }
    discards.unstore_orphans();
    for (size_t place = 0; place < taken.inputs.size(); place++) {
      if (is_donatable(*Value::from(PyList_GET_ITEM(taken.inputs.ptr(), place)))) donatable.append(place);
    }
    start += taken.entries.size();
    written_.clear(), input_places_.clear();
    produced_ = 0, has_checks = has_forward_checks = false, cut_before = py::none();
    recording.entries.reserve(taken.entries.size());
    auto key = taken.key(outputs);
    return py::make_tuple(std::move(taken), key, outputs, values, py::frozenset(donatable));
  }

 private:
  std::vector<std::pair<int, int64_t>> pending_while_locked() const {
    std::vector<std::pair<int, int64_t>> live;
    for (const auto& [id, source] : written_) {
      if (Allocator::instance().alive(id)) live.emplace_back(source, id);
    }
    std::sort(live.begin(), live.end());
    return live;
  }

  ska::flat_hash_map<int64_t, int> written_;  // by the storage's id
  ska::flat_hash_map<const Value*, int> input_places_;
  int produced_ = 0;
};

// Replaces all of a storage's contents. Ops that are already recorded keep the old ones.
inline void store(Block& block, Value* value) {
  Discards discards;
  if (block.writer) block.writer->forget(block);
  block.contents = nullptr;
  Py_INCREF(value->object());
  value->stored = true;
  discards.unstore(std::exchange(block.value, value));
  discards.unstore_orphans();
}

}  // namespace torch_pjrt
