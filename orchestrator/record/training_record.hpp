// The record of one config's training. docs/results.md describes each field; none is ever renamed
// or removed. A new one is a member here and a line in record_json.cpp.
//
// A member is Json where its keys are open: those of a config, or whatever ranks report. Each
// struct's `rest` is null unless it was read from JSON. It then has the fields that this release
// does not know, and a null in the place of each known one, which keeps their order.
#pragma once

#include "orchestrator/record/typed_field.hpp"

namespace parorch {
namespace recorded {

struct Failure {
  Count rank;  ///< The one at fault, if the evidence names one.
  Text host;
  Text phase;
  Count step;
  List<std::string> evidence;
  Text hint;
  Json rest;
};

/// In milliseconds, of all timed steps.
struct StepTimes {
  Number median;
  Number min;
  Number max;
  Number p95;
  List<double> samples;
  Json rest;
};

/// What `plan` expected.
struct Prediction {
  Text hardware;
  Field<bool> fits;
  Number device_gb;
  Number host_gb;
  Number step_ms;
  Number exposed_communication_ms;
  Number bubble_ms;
  Number offload_ms;
  Number step_error;  ///< Predicted / measured - 1.
  Json rest;
};

/// A run that failed has only `hardware`, and only a command has the last three.
struct Projection {
  Text hardware;
  Number exposed_communication_ms = Absent();
  Number bubble_ms = Absent();
  Number communication_ms = Absent();
  List<double> stage_ms = Absent();
  Count forward_passes = Absent();
  Json rest;
};

/// In samples a second.
struct Repeats {
  Number best;
  Number median;
  Number spread;  ///< (best - worst) / median.
  List<double> samples;
  Json rest;
};

struct BestConcurrency {
  Number joint_samples_per_sec;
  Number one_copy_samples_per_sec;
  Number ratio;
  Json rest;
};

/// Copies side by side against one alone, as medians over the repeats.
struct Concurrency {
  Number joint_samples_per_sec;
  Number one_copy_samples_per_sec;
  Number ratio;
  Field<BestConcurrency> best;
  Json rest;
};

/// The median of each kind of step.
struct ZenFlow {
  Count window_steps;
  Number accumulate_ms;
  Number update_ms;
  Number select_ms;
  Number stall_ms;
  Json rest;
};

struct Finetune {
  Json settings;
  Number epochs;
  Count resumed_from;
  Count checkpoint;   ///< The step to resume from, if the model was not saved.
  OpenList held_out;  ///< {step, loss}, as the first rank reported them.
  Text saved;
  Json rest;
};

}  // namespace recorded

struct TrainingRecord {
  Count schema;
  Text id;
  Text engine;
  Field<Status> status;
  Text error;
  Field<recorded::Failure> failure;
  Text strategy;
  Text model_size;
  Count num_gpus;
  Count batch_size;
  Count seq_len;
  Count tp_size;
  Count pp_size;
  Count num_microbatches;
  Text gpu;
  Number throughput_samples_per_sec;
  Number tokens_per_sec;
  Number mfu;
  Field<recorded::StepTimes> step_ms;
  Text timing;
  Field<recorded::Prediction> prediction;
  Field<recorded::Projection> projection;
  Field<recorded::Repeats> repeats;
  Field<recorded::Concurrency> concurrency;
  Count neighbours;
  Number peak_gpu_mem_gb;
  Number device_gb;
  Json mem_profile;
  OpenList arena_bytes;
  List<double> loss;
  List<double> grad_norm;
  Count parameters;
  Count active_parameters;
  Count trainable_parameters;
  Count dropped_tokens;
  Number max_expert_load;
  Text attention;
  OpenList breakdown;
  OpenList telemetry;
  OpenList offload;
  Field<recorded::ZenFlow> zenflow;
  OpenList binding;
  Field<recorded::Finetune> finetune;
  List<std::string> notes;
  Json figures;
  Json config;
  List<std::string> given_keys;
  Text inputs;
  Json command_files;
  Json machine;
  Text started;
  Number wall_s;
  Text logs;
  OpenList attempts;
  Json rest;
};

using TrainingRecords = std::vector<TrainingRecord>;

}  // namespace parorch
