// `finetune --data`: records or text become tokens, by make_tokens.py.
#pragma once

#include <filesystem>

#include "orchestrator/finetune/request.hpp"

namespace parorch {

/// Makes the tokens in the results folder, unless those of the same data, tokenizer and options are
/// there. `model` is the folder that has the tokenizer. Throws InputError.
std::filesystem::path tokens_of_data(Console& console, const FinetuneRequest& request,
                                     const std::filesystem::path& model, int seq);

}  // namespace parorch
