// Writes llama.cpp's float32 logits for every position of a prompt. llama-perplexity gives only
// those of the second half, and massive activations arise at the first positions.
//
// Usage: llama_logits MODEL.gguf THREADS TOKEN... > logits
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int argc, char** argv) {
  if (argc < 4) return EXIT_FAILURE;
  const int count = argc - 3;
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return EXIT_FAILURE;

  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = count;
  params.n_threads = params.n_threads_batch = std::atoi(argv[2]);
  // From 32 tokens on, a build with BLAS would multiply in float and leave the inputs unrounded.
  params.n_ubatch = 16;
  // Flash attention sums in float16, which would add to the error.
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, params);

  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = std::atoi(argv[3 + i]);
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  if (!context || llama_decode(context, batch)) return EXIT_FAILURE;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 0; i < count; ++i) {
    std::fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
  }
}
