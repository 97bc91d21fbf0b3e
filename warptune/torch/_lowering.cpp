// Goes into Inductor's C++ wrapper. `table` has the addresses of native_call.c's two functions,
// and then those of the layers' tables.
static int64_t warptune_address(AtenTensorHandle tensor) {
    void* address = nullptr;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &address));
    return reinterpret_cast<int64_t>(address);
}

// `tensors` has the inputs, and then the result.
static __attribute__((noinline)) void warptune_layer(
    AtenTensorHandle table, int index, std::initializer_list<AtenTensorHandle> tensors,
    std::initializer_list<int64_t> sizes) {
    const int64_t* words = reinterpret_cast<const int64_t*>(warptune_address(table));
    const int64_t call = words[2 + index];
    int64_t given[tensors.size() + sizes.size()], *next = given, workspace = 0;
    void* stream = nullptr;
    for (AtenTensorHandle tensor : tensors) *next++ = warptune_address(tensor);
    for (int64_t size : sizes) *next++ = size;
#if WARPTUNE_ON_GPU
    // PyTorch's allocator frees in stream order, so these may go once the launches are made.
    std::vector<torch::aot_inductor::RAIIAtenTensorHandle> held;
    AtenTensorHandle made;
    for (size_t i = 0; i + 1 < tensors.size(); ++i) {
        if (given[i] % 16 == 0) continue;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone(tensors.begin()[i], &made));
        held.emplace_back(made);
        given[i] = warptune_address(made);
    }
    int32_t device;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(*tensors.begin(), &device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    const int64_t bytes = reinterpret_cast<int64_t (*)(int64_t, int64_t*)>(words[1])(call, given);
    if (bytes) {
        const int64_t stride = 1;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
            1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(), device, &made));
        held.emplace_back(made);
        workspace = warptune_address(made);
    }
#endif
    const auto run = reinterpret_cast<int (*)(int64_t, int64_t*, int64_t, void*)>(words[0]);
    if (const int status = run(call, given, workspace, stream))
        throw std::runtime_error("a launch failed with status " + std::to_string(status));
}
