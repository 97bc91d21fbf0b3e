/* The parts of ONNX Runtime's C interface that the library uses. Its wheel has no headers, and its
 * tables only grow, so each entry is named by its position. A test holds these lists against the
 * real header. Each line is: position, name, result, parameters. */

#define WT_ORT_VERSION 17 /* the first with KernelContext_ParallelFor */
#define WT_ORT_FAIL 1
#define WT_ORT_FLOAT 1
#define WT_ORT_INT32 6
#define WT_ORT_REQUIRED 0
#define WT_ORT_OPTIONAL 1
#define WT_ORT_DEFAULT_MEMORY 0

/* OrtApiBase */
#define WT_ORT_BASE(X) X(0, GetApi, const OrtApi*, (uint32_t))

/* OrtApi */
#define WT_ORT_API(X)                                                                              \
  X(0, CreateStatus, OrtStatus*, (OrtErrorCode, const char*))                                      \
  X(26, CreateCustomOpDomain, OrtStatus*, (const char*, OrtCustomOpDomain**))                      \
  X(27, CustomOpDomain_Add, OrtStatus*, (OrtCustomOpDomain*, const OrtCustomOp*))                  \
  X(28, AddCustomOpDomain, OrtStatus*, (OrtSessionOptions*, OrtCustomOpDomain*))                   \
  X(51, GetTensorMutableData, OrtStatus*, (OrtValue*, void**))                                     \
  X(61, GetDimensionsCount, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, size_t*))               \
  X(62, GetDimensions, OrtStatus*, (const OrtTensorTypeAndShapeInfo*, int64_t*, size_t))           \
  X(65, GetTensorTypeAndShape, OrtStatus*, (const OrtValue*, OrtTensorTypeAndShapeInfo**))         \
  X(86, KernelInfoGetAttribute_int64, OrtStatus*, (const OrtKernelInfo*, const char*, int64_t*))   \
  X(88, KernelContext_GetInputCount, OrtStatus*, (const OrtKernelContext*, size_t*))               \
  X(90, KernelContext_GetInput, OrtStatus*, (const OrtKernelContext*, size_t, const OrtValue**))   \
  X(91, KernelContext_GetOutput, OrtStatus*,                                                       \
    (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**))                               \
  X(93, ReleaseStatus, void, (OrtStatus*))                                                         \
  X(99, ReleaseTensorTypeAndShapeInfo, void, (OrtTensorTypeAndShapeInfo*))                         \
  X(274, KernelContext_ParallelFor, OrtStatus*,                                                    \
    (const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

/* OrtCustomOp, which the library fills in. Position 0 is its version. */
#define WT_ORT_OPERATOR(X)                                                                         \
  X(2, GetName, const char*, (const OrtCustomOp*))                                                 \
  X(3, GetExecutionProviderType, const char*, (const OrtCustomOp*))                                \
  X(4, GetInputType, ONNXTensorElementDataType, (const OrtCustomOp*, size_t))                      \
  X(5, GetInputTypeCount, size_t, (const OrtCustomOp*))                                            \
  X(6, GetOutputType, ONNXTensorElementDataType, (const OrtCustomOp*, size_t))                     \
  X(7, GetOutputTypeCount, size_t, (const OrtCustomOp*))                                           \
  X(9, KernelDestroy, void, (void*))                                                               \
  X(10, GetInputCharacteristic, OrtCustomOpInputOutputCharacteristic,                              \
    (const OrtCustomOp*, size_t))                                                                  \
  X(11, GetOutputCharacteristic, OrtCustomOpInputOutputCharacteristic,                             \
    (const OrtCustomOp*, size_t))                                                                  \
  X(12, GetInputMemoryType, OrtMemType, (const OrtCustomOp*, size_t))                              \
  X(17, CreateKernelV2, OrtStatus*,                                                                \
    (const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**))                             \
  X(18, KernelComputeV2, OrtStatus*, (void*, OrtKernelContext*))
#define WT_ORT_OPERATOR_WORDS 22 /* in this version; the entries that are not listed stay null */
