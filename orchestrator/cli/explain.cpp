// parorch explain: one config's memory and time by cause, with nothing started.
#include "orchestrator/cli/planning.hpp"
#include "orchestrator/plan/explanation.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {
namespace {

int explain_config(Session& session, const Arguments& arguments) {
  const Hardware hardware = hardware_to_plan_for(session, arguments);
  const TrainingBudget budget = read_budget(arguments);
  Json keys = arguments.keys;
  if (keys.value("ranks", Json()).is_null()) {
    Config layout;
    from_json(keys, layout);
    keys.update(normalize_keys({{"ranks", fewest_ranks(layout)}}));
  }
  announce_job(session, keys, hardware);
  const PlannedJob job = job_on(hardware, keys);
  const Explanation explanation = explain(job, {.threads = planning_threads(session)});
  print_result(arguments, json_text(explanation_json(explanation, job, budget), 2) + "\n",
               explanation_text(explanation, job, budget));
  return 0;
}

}  // namespace

Command explain_command() {
  return {"explain",
          "Predict where one layout's memory and time go, and what would help most",
          {{"Why does FSDP take so much memory here?",
            "parorch explain --model llama3-8b --gpus 8 --hardware A100 --stack fsdp --strategy "
            "fsdp --seq 4k"}},
          "planning.md",
          prediction_options(),
          true,
          explain_config,
          Rest::nothing,
          {.without_topics = {KeyTopic::script, KeyTopic::timing, KeyTopic::processes},
           .without = {"lr", "weight_decay", "seed", "tokens", "token_type", "graph", "fault"},
           .defaults = {{"ranks", "the fewest that the layout takes"},
                        {"backend", "the profile's"},
                        {"nodes", "as many as the profile needs"}}}};
}

}  // namespace parorch
