#include <unistd.h>

#include "verify/execute/protocol.h"
#include "verify/execute/worker.h"
#include "verify/formats/conventions/descriptions.h"

namespace fla_verify {
namespace {

class Caller : public Implementation {
 public:
  explicit Caller(Opening opening) : info_(exchange<Greeting>(opening).info) {}

  const ImplementationInfo& info() override { return info_; }
  void restart() override {}

  Run run(const Call& call, const RunSettings& settings) override {
    Request kind = Request::run;
    RunRequest request{description_key(call.op()), call.tensors(), call.options(), settings};
    return exchange<Run>(kind, request);
  }

 private:
  template <class Answer, class... Parts>
  static Answer exchange(Parts&... request) {
    try {
      Channel(STDIN_FILENO, Channel::Direction::send)(request...).flush();
      Channel in(STDIN_FILENO, Channel::Direction::receive);
      Reply reply = Reply::ready;
      Answer answer;
      in(reply);
      receive_answer(in, reply, answer);
      return answer;
    } catch (const ChannelBroken&) {
      throw Unavailable("the process that holds the kernel has gone");
    }
  }

  ImplementationInfo info_;
};

}  // namespace

std::unique_ptr<Implementation> connect_to_caller(const WorkerSettings& settings) {
  return std::make_unique<Caller>(Opening{"caller", settings});
}

}  // namespace fla_verify
