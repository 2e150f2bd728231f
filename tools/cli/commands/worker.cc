// The hidden command that runs a kernel for the other commands.

#include "tools/cli/command.h"
#include "verify/execute/serve.h"

namespace fla_verify::cli {
namespace {

class WorkerCommand : public Command {
 public:
  void declare(Flags& /*flags*/) override {}
  int run() override { serve(load_kernel); }
};

const Registration<WorkerCommand> registration("worker", 1000, "");

}  // namespace
}  // namespace fla_verify::cli
