" Source this before llama.vim loads. The ring of chunks from other files is kept small for a CPU.
let g:llama_config = {
    \ 'endpoint_fim': 'http://127.0.0.1:8012/infill',
    \ 'n_prefix': 64,
    \ 'n_suffix': 16,
    \ 'ring_n_chunks': 4,
    \ 'ring_chunk_size': 32,
    \ }
