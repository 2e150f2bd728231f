// A serving call of a recurrence, token by token in float: pools, drafts and checkpoints. Each virtual
// function is a place where a mutant can go wrong.
#pragma once

#include "fuzz/controls/launch.h"

namespace fla_verify::controls {

// For FlaPlugin::serving.
inline constexpr const char* kServingFeatures =
    "state_dtype,round_each_token,has_initial_state,final_state_indices,num_accepted_tokens,"
    "token_state_indices,parent_tokens,checkpoint_offsets,disable_state_update,output_token_states,"
    "checkpoint_interval,return_intermediate_states";

// Whether it has one of those other than state_dtype, which a plain Launch takes.
bool is_serving(const FlaCall& call);

class ServingLaunch : public Launch {
 public:
  explicit ServingLaunch(const FlaCall& call) : Launch(call, false) {}

  void serve();

 protected:
  virtual int64_t start_column(int64_t n) const;  // of the table of slots
  virtual bool is_fresh(int64_t n) const;
  virtual int64_t parent(const Sequence& sequence, int64_t token) const;
  virtual int64_t final_slot(int64_t n, const Sequence& sequence) const;
  virtual int64_t row_of_token_states(const Sequence& sequence) const { return sequence.batch; }
  virtual int64_t checkpoint_tokens(int64_t tokens) const { return tokens; }
  virtual int64_t slot_stride(const DLTensor& states) const { return states.strides[0]; }

  const FlaTensor* find(std::string_view name) const;
  int64_t index(std::string_view name, int64_t flat) const;

 private:
  const FlaTensor& output() const { return find("o") != nullptr ? *find("o") : *find("out"); }

  // States follow the tokens: states[t] is the one after t of them.
  std::vector<Matrix> scan(int64_t n, const Sequence& sequence, int64_t head);
  void store_states(int64_t n, const Sequence& sequence, int64_t head, int64_t first_checkpoint,
                    const std::vector<Matrix>& states) const;
  Window state_window(const FlaTensor& tensor, int64_t first, int64_t head) const;
  Matrix as_stored(const Matrix& state) const;
  int64_t checkpoint_count(const Sequence& sequence) const;
};

}  // namespace fla_verify::controls
