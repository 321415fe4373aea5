// The position of each operand in `InfiniOpsCall.values`. Generated from the
// operators' declarations: do not edit it.
// clang-format off
#pragma once

#ifdef __cplusplus
namespace infini_ops::op {
namespace relu {
inline constexpr const char* kOperator = "relu";
inline constexpr int kInput = 0, kOut = 1;
}
namespace sigmoid {
inline constexpr const char* kOperator = "sigmoid";
inline constexpr int kInput = 0, kOut = 1;
}
namespace silu {
inline constexpr const char* kOperator = "silu";
inline constexpr int kInput = 0, kOut = 1;
}
namespace gelu {
inline constexpr const char* kOperator = "gelu";
inline constexpr int kInput = 0, kApproximate = 1, kOut = 2;
}
namespace swiglu {
inline constexpr const char* kOperator = "swiglu";
inline constexpr int kInput = 0, kGate = 1, kOut = 2;
}
namespace silu_and_mul {
inline constexpr const char* kOperator = "silu_and_mul";
inline constexpr int kInput = 0, kOut = 1;
}
namespace gelu_and_mul {
inline constexpr const char* kOperator = "gelu_and_mul";
inline constexpr int kInput = 0, kApproximate = 1, kOut = 2;
}
namespace add {
inline constexpr const char* kOperator = "add";
inline constexpr int kInput = 0, kOther = 1, kAlpha = 2, kOut = 3;
}
namespace sub {
inline constexpr const char* kOperator = "sub";
inline constexpr int kInput = 0, kOther = 1, kAlpha = 2, kOut = 3;
}
namespace mul {
inline constexpr const char* kOperator = "mul";
inline constexpr int kInput = 0, kOther = 1, kOut = 2;
}
namespace div {
inline constexpr const char* kOperator = "div";
inline constexpr int kInput = 0, kOther = 1, kRoundingMode = 2, kOut = 3;
}
namespace scaled_dot_product_attention {
inline constexpr const char* kOperator = "scaled_dot_product_attention";
inline constexpr int kQuery = 0, kKey = 1, kValue = 2, kAttnMask = 3, kDropoutP = 4, kIsCausal = 5, kScale = 6, kEnableGqa = 7, kOut = 8;
}
namespace flash_attn_varlen_func {
inline constexpr const char* kOperator = "flash_attn_varlen_func";
inline constexpr int kQ = 0, kK = 1, kV = 2, kCuSeqlensQ = 3, kCuSeqlensK = 4, kAlibiSlopes = 5, kBlockTable = 6, kMaxSeqlenQ = 7, kMaxSeqlenK = 8, kDropoutP = 9, kSoftmaxScale = 10, kCausal = 11, kWindowSize = 12, kSoftcap = 13, kDeterministic = 14, kReturnAttnProbs = 15, kOut = 16, kSoftmaxLse = 17, kSDmask = 18, kSinks = 19, kKDescale = 20, kVDescale = 21, kSequsedK = 22;
}
namespace flash_attn_with_kvcache {
inline constexpr const char* kOperator = "flash_attn_with_kvcache";
inline constexpr int kQ = 0, kKCache = 1, kVCache = 2, kK = 3, kV = 4, kRotaryCos = 5, kRotarySin = 6, kCacheSeqlens = 7, kCacheBatchIdx = 8, kCacheLeftpad = 9, kBlockTable = 10, kAlibiSlopes = 11, kSoftmaxScale = 12, kCausal = 13, kWindowSize = 14, kSoftcap = 15, kRotaryInterleaved = 16, kNumSplits = 17, kReturnSoftmaxLse = 18, kOut = 19, kSoftmaxLse = 20, kSinks = 21, kKDescale = 22, kVDescale = 23, kTreeMask = 24;
}
namespace merge_attn_states {
inline constexpr const char* kOperator = "merge_attn_states";
inline constexpr int kA = 0, kALse = 1, kB = 2, kBLse = 3, kOut = 4, kLse = 5;
}
namespace embedding {
inline constexpr const char* kOperator = "embedding";
inline constexpr int kInput = 0, kWeight = 1, kPaddingIdx = 2, kMaxNorm = 3, kNormType = 4, kScaleGradByFreq = 5, kSparse = 6, kOut = 7;
}
namespace fused_rotary {
inline constexpr const char* kOperator = "fused_rotary";
inline constexpr int kQuery = 0, kKey = 1, kCos = 2, kSin = 3, kInterleaved = 4, kQueryWeight = 5, kKeyWeight = 6, kEps = 7, kWeightOffset = 8, kValue = 9, kSlotMapping = 10, kKeyCache = 11, kValueCache = 12, kQueryOut = 13, kKeyOut = 14;
}
namespace reshape_and_cache_flash {
inline constexpr const char* kOperator = "reshape_and_cache_flash";
inline constexpr int kKey = 0, kValue = 1, kSlotMapping = 2, kKScale = 3, kVScale = 4, kKvCacheDtype = 5, kKeyCache = 6, kValueCache = 7;
}
namespace concat_and_cache_mla {
inline constexpr const char* kOperator = "concat_and_cache_mla";
inline constexpr int kKvC = 0, kKPe = 1, kKvCache = 2, kSlotMapping = 3, kKvCacheDtype = 4, kScale = 5;
}
namespace gemm {
inline constexpr const char* kOperator = "gemm";
inline constexpr int kA = 0, kB = 1, kC = 2, kAlpha = 3, kBeta = 4, kTransA = 5, kTransB = 6, kY = 7;
}
namespace matmul {
inline constexpr const char* kOperator = "matmul";
inline constexpr int kInput = 0, kOther = 1, kOut = 2;
}
namespace mm {
inline constexpr const char* kOperator = "mm";
inline constexpr int kInput = 0, kMat2 = 1, kOut = 2;
}
namespace bmm {
inline constexpr const char* kOperator = "bmm";
inline constexpr int kInput = 0, kMat2 = 1, kOut = 2;
}
namespace addmm {
inline constexpr const char* kOperator = "addmm";
inline constexpr int kInput = 0, kMat1 = 1, kMat2 = 2, kBeta = 3, kAlpha = 4, kOut = 5;
}
namespace linear {
inline constexpr const char* kOperator = "linear";
inline constexpr int kInput = 0, kWeight = 1, kBias = 2, kOut = 3;
}
namespace topk_softmax {
inline constexpr const char* kOperator = "topk_softmax";
inline constexpr int kGatingOutput = 0, kBias = 1, kIsPadding = 2, kRenormalize = 3, kTopkWeights = 4, kTopkIndices = 5, kTokenExpertIndices = 6, kTopk = 7;
}
namespace topk_sigmoid {
inline constexpr const char* kOperator = "topk_sigmoid";
inline constexpr int kGatingOutput = 0, kEScoreCorrectionBias = 1, kIsPadding = 2, kRenormalize = 3, kRoutedScalingFactor = 4, kTopkWeights = 5, kTopkIds = 6, kTokenExpertIndices = 7, kTopk = 8;
}
namespace grouped_topk {
inline constexpr const char* kOperator = "grouped_topk";
inline constexpr int kScores = 0, kBias = 1, kNumExpertGroup = 2, kTopkGroup = 3, kTopk = 4, kRenormalize = 5, kRoutedScalingFactor = 6, kScoringFunc = 7, kTopkValues = 8, kTopkIndices = 9;
}
namespace moe_align_block_size {
inline constexpr const char* kOperator = "moe_align_block_size";
inline constexpr int kTopkIds = 0, kExpertMap = 1, kNumExperts = 2, kBlockSize = 3, kSortedTokenIds = 4, kExpertsIds = 5, kNumTokensPostPad = 6;
}
namespace get_cutlass_moe_mm_data {
inline constexpr const char* kOperator = "get_cutlass_moe_mm_data";
inline constexpr int kTopkIds = 0, kNumExperts = 1, kN = 2, kK = 3, kIsGated = 4, kExpertOffsets = 5, kProblemSizes1 = 6, kProblemSizes2 = 7, kInputPermutation = 8, kOutputPermutation = 9, kBlockscaleOffsets = 10;
}
namespace moe_sum {
inline constexpr const char* kOperator = "moe_sum";
inline constexpr int kInput = 0, kTopkIds = 1, kExpertMap = 2, kOutput = 3;
}
namespace fused_experts {
inline constexpr const char* kOperator = "fused_experts";
inline constexpr int kHiddenStates = 0, kW1 = 1, kW2 = 2, kTopkWeights = 3, kTopkIds = 4, kActivation = 5, kExpertMap = 6, kW1Bias = 7, kW2Bias = 8, kInterleaved = 9, kLimit = 10, kAlpha = 11, kResidual = 12, kOut = 13;
}
namespace grouped_mm {
inline constexpr const char* kOperator = "grouped_mm";
inline constexpr int kMatA = 0, kMatB = 1, kOffs = 2, kOut = 3;
}
namespace cast {
inline constexpr const char* kOperator = "cast";
inline constexpr int kInput = 0, kOut = 1;
}
namespace copy {
inline constexpr const char* kOperator = "copy";
inline constexpr int kSrc = 0, kNonBlocking = 1, kOut = 2;
}
namespace fill {
inline constexpr const char* kOperator = "fill";
inline constexpr int kInput = 0, kValue = 1, kOut = 2;
}
namespace cat {
inline constexpr const char* kOperator = "cat";
inline constexpr int kTensors = 0, kDim = 1, kOut = 2;
}
namespace rms_norm {
inline constexpr const char* kOperator = "rms_norm";
inline constexpr int kInput = 0, kWeight = 1, kEps = 2, kOut = 3, kWeightOffset = 4;
}
namespace add_rms_norm {
inline constexpr const char* kOperator = "add_rms_norm";
inline constexpr int kInput = 0, kResidual = 1, kWeight = 2, kEps = 3, kOut = 4, kResidualOut = 5;
}
namespace fused_add_rms_norm {
inline constexpr const char* kOperator = "fused_add_rms_norm";
inline constexpr int kInput = 0, kResidual = 1, kWeight = 2, kEpsilon = 3;
}
namespace layer_norm {
inline constexpr const char* kOperator = "layer_norm";
inline constexpr int kInput = 0, kWeight = 1, kBias = 2, kEps = 3, kOut = 4, kNormalizedShape = 5;
}
namespace fused_linear {
inline constexpr const char* kOperator = "fused_linear";
inline constexpr int kInput = 0, kWeight = 1, kBias = 2, kResidual = 3, kNormWeight = 4, kEps = 5, kWeightOffset = 6, kConstantWeights = 7, kOut = 8;
}
namespace gated_linear {
inline constexpr const char* kOperator = "gated_linear";
inline constexpr int kInput = 0, kGateWeight = 1, kUpWeight = 2, kGateBias = 3, kUpBias = 4, kActivation = 5, kNormWeight = 6, kEps = 7, kWeightOffset = 8, kConstantWeights = 9, kOut = 10;
}
namespace qkv_linear {
inline constexpr const char* kOperator = "qkv_linear";
inline constexpr int kInput = 0, kQWeight = 1, kKWeight = 2, kVWeight = 3, kQBias = 4, kKBias = 5, kVBias = 6, kNormWeight = 7, kEps = 8, kWeightOffset = 9, kConstantWeights = 10, kQ = 11, kK = 12, kV = 13;
}
namespace dequantized_linear {
inline constexpr const char* kOperator = "dequantized_linear";
inline constexpr int kInput = 0, kCodes = 1, kScales = 2, kZeros = 3, kOrder = 4, kFactor = 5, kBias = 6, kFormat = 7, kGroupSize = 8, kBlockRows = 9, kOut = 10;
}
namespace dequantized_experts {
inline constexpr const char* kOperator = "dequantized_experts";
inline constexpr int kHiddenStates = 0, kW1 = 1, kW2 = 2, kTopkWeights = 3, kTopkIds = 4, kActivation = 5, kExpertMap = 6, kW1Bias = 7, kW2Bias = 8, kInterleaved = 9, kLimit = 10, kAlpha = 11, kResidual = 12, kW1Scales = 13, kW2Scales = 14, kW1Zeros = 15, kW2Zeros = 16, kW1Factor = 17, kW2Factor = 18, kFormat = 19, kW1GroupSize = 20, kW2GroupSize = 21, kW1BlockRows = 22, kW2BlockRows = 23, kOut = 24;
}
namespace moe_wna16_gemm {
inline constexpr const char* kOperator = "moe_wna16_gemm";
inline constexpr int kInput = 0, kBQweight = 1, kBScales = 2, kBQzeros = 3, kTopkWeights = 4, kSortedTokenIds = 5, kExpertIds = 6, kNumTokensPostPad = 7, kTopK = 8, kBlockSizeM = 9, kBlockSizeN = 10, kBlockSizeK = 11, kBit = 12, kOutput = 13;
}
namespace scaled_fp8_quant {
inline constexpr const char* kOperator = "scaled_fp8_quant";
inline constexpr int kInput = 0, kScale = 1, kUsePerTokenIfDynamic = 2, kOut = 3, kOutScale = 4;
}
namespace per_token_group_quant_fp8 {
inline constexpr const char* kOperator = "per_token_group_quant_fp8";
inline constexpr int kX = 0, kGroupSize = 1, kEps = 2, kUseUe8m0 = 3, kGate = 4, kOut = 5, kOutScale = 6;
}
namespace w8a8_block_scaled_mm {
inline constexpr const char* kOperator = "w8a8_block_scaled_mm";
inline constexpr int kA = 0, kB = 1, kAs = 2, kBs = 3, kBlockSize = 4, kOut = 5;
}
namespace cutlass_scaled_mm {
inline constexpr const char* kOperator = "cutlass_scaled_mm";
inline constexpr int kA = 0, kB = 1, kScaleA = 2, kScaleB = 3, kBias = 4, kOut = 5;
}
namespace gptq_marlin_repack {
inline constexpr const char* kOperator = "gptq_marlin_repack";
inline constexpr int kBQWeight = 0, kPerm = 1, kSizeK = 2, kSizeN = 3, kNumBits = 4, kIsA8bit = 5, kOut = 6;
}
namespace awq_marlin_repack {
inline constexpr const char* kOperator = "awq_marlin_repack";
inline constexpr int kBQWeight = 0, kSizeK = 1, kSizeN = 2, kNumBits = 3, kIsA8bit = 4, kOut = 5;
}
namespace gated_delta_rule {
inline constexpr const char* kOperator = "gated_delta_rule";
inline constexpr int kQ = 0, kK = 1, kV = 2, kG = 3, kBeta = 4, kState = 5, kOut = 6, kScale = 7, kUseQkL2norm = 8, kALog = 9, kDtBias = 10, kCuSeqlens = 11, kStateIndices = 12, kHasInitialState = 13;
}
namespace causal_conv1d {
inline constexpr const char* kOperator = "causal_conv1d";
inline constexpr int kX = 0, kWeight = 1, kBias = 2, kState = 3, kOut = 4, kActivation = 5, kCuSeqlens = 6, kStateIndices = 7, kHasInitialState = 8;
}
namespace rms_norm_gated {
inline constexpr const char* kOperator = "rms_norm_gated";
inline constexpr int kX = 0, kG = 1, kWeight = 2, kBias = 3, kEps = 4, kOut = 5;
}
namespace argmax {
inline constexpr const char* kOperator = "argmax";
inline constexpr int kInput = 0, kDim = 1, kKeepdim = 2, kOut = 3;
}
namespace rotary_embedding {
inline constexpr const char* kOperator = "rotary_embedding";
inline constexpr int kPositions = 0, kQuery = 1, kKey = 2, kCosSinCache = 3, kHeadSize = 4, kIsNeox = 5, kRopeDimOffset = 6, kInverse = 7, kMropeSection = 8, kMropeInterleaved = 9;
}
namespace top_k_top_p_sampling_from_logits {
inline constexpr const char* kOperator = "top_k_top_p_sampling_from_logits";
inline constexpr int kLogits = 0, kTopK = 1, kTopP = 2, kIndices = 3, kFilterApplyOrder = 4, kDeterministic = 5, kCheckNan = 6, kSeed = 7, kOffset = 8, kOut = 9, kTemperature = 10, kMinP = 11, kBatchInvariant = 12;
}
namespace top_k_top_p_probs_from_logits {
inline constexpr const char* kOperator = "top_k_top_p_probs_from_logits";
inline constexpr int kLogits = 0, kTopK = 1, kTopP = 2, kFilterApplyOrder = 3, kOut = 4, kTemperature = 5, kMinP = 6;
}
namespace apply_penalties {
inline constexpr const char* kOperator = "apply_penalties";
inline constexpr int kLogits = 0, kPromptTokens = 1, kOutputTokens = 2, kPresence = 3, kFrequency = 4, kRepetition = 5, kOut = 6;
}
namespace compute_token_logprobs {
inline constexpr const char* kOperator = "compute_token_logprobs";
inline constexpr int kLogits = 0, kTokenIds = 1, kOut = 2;
}
namespace chain_speculative_sampling {
inline constexpr const char* kOperator = "chain_speculative_sampling";
inline constexpr int kDraftProbs = 0, kDraftTokenIds = 1, kTargetProbs = 2, kSeed = 3, kOffset = 4, kOut = 5;
}
namespace softmax {
inline constexpr const char* kOperator = "softmax";
inline constexpr int kInput = 0, kDim = 1, kDtype = 2, kOut = 3;
}
namespace scaled_softmax {
inline constexpr const char* kOperator = "scaled_softmax";
inline constexpr int kInput = 0, kScale = 1, kOut = 2;
}
namespace causal_softmax {
inline constexpr const char* kOperator = "causal_softmax";
inline constexpr int kInput = 0, kOut = 1;
}
namespace rms_norm_backward {
inline constexpr const char* kOperator = "rms_norm_backward";
inline constexpr int kGrad = 0, kInput = 1, kWeight = 2, kEps = 3, kWeightOffset = 4, kResidualGrad = 5, kInputGrad = 6, kWeightGrad = 7;
}
namespace layer_norm_backward {
inline constexpr const char* kOperator = "layer_norm_backward";
inline constexpr int kGrad = 0, kInput = 1, kWeight = 2, kBias = 3, kEps = 4, kInputGrad = 5, kWeightGrad = 6, kBiasGrad = 7;
}
namespace gated_activation_backward {
inline constexpr const char* kOperator = "gated_activation_backward";
inline constexpr int kGrad = 0, kInput = 1, kGate = 2, kActivation = 3, kInputGrad = 4, kGateGrad = 5;
}
namespace softmax_backward {
inline constexpr const char* kOperator = "softmax_backward";
inline constexpr int kGrad = 0, kResult = 1, kDim = 2, kScale = 3, kCausal = 4, kOut = 5;
}
namespace embedding_backward {
inline constexpr const char* kOperator = "embedding_backward";
inline constexpr int kGrad = 0, kInput = 1, kRows = 2, kPaddingIdx = 3, kScaleGradByFreq = 4, kOut = 5;
}
namespace grouped_outer {
inline constexpr const char* kOperator = "grouped_outer";
inline constexpr int kMatA = 0, kMatB = 1, kOffs = 2, kOut = 3;
}
namespace flash_attn_backward {
inline constexpr const char* kOperator = "flash_attn_backward";
inline constexpr int kGrad = 0, kQ = 1, kK = 2, kV = 3, kResult = 4, kSoftmaxLse = 5, kCuSeqlensQ = 6, kCuSeqlensK = 7, kMaxSeqlenQ = 8, kMaxSeqlenK = 9, kAlibiSlopes = 10, kSoftmaxScale = 11, kCausal = 12, kWindowSize = 13, kSoftcap = 14, kDeterministic = 15, kLseGrad = 16, kQGrad = 17, kKGrad = 18, kVGrad = 19;
}
namespace cross_entropy_rows {
inline constexpr const char* kOperator = "cross_entropy_rows";
inline constexpr int kLogits = 0, kTarget = 1, kGrad = 2, kWeight = 3, kIgnoreIndex = 4, kLabelSmoothing = 5, kSoftcap = 6, kLosses = 7, kLogitsGrad = 8;
}
namespace linear_cross_entropy_rows {
inline constexpr const char* kOperator = "linear_cross_entropy_rows";
inline constexpr int kInput = 0, kLinearWeight = 1, kLinearBias = 2, kTarget = 3, kGrad = 4, kWeight = 5, kIgnoreIndex = 6, kLabelSmoothing = 7, kSoftcap = 8, kOfInput = 9, kOfLinearWeight = 10, kOfLinearBias = 11, kLosses = 12, kInputGrad = 13, kLinearWeightGrad = 14, kLinearBiasGrad = 15;
}
}  // namespace infini_ops::op
#else
#define INFINI_OPS_RELU_OPERATOR "relu"
enum { INFINI_OPS_RELU_INPUT, INFINI_OPS_RELU_OUT };
#define INFINI_OPS_SIGMOID_OPERATOR "sigmoid"
enum { INFINI_OPS_SIGMOID_INPUT, INFINI_OPS_SIGMOID_OUT };
#define INFINI_OPS_SILU_OPERATOR "silu"
enum { INFINI_OPS_SILU_INPUT, INFINI_OPS_SILU_OUT };
#define INFINI_OPS_GELU_OPERATOR "gelu"
enum { INFINI_OPS_GELU_INPUT, INFINI_OPS_GELU_APPROXIMATE, INFINI_OPS_GELU_OUT };
#define INFINI_OPS_SWIGLU_OPERATOR "swiglu"
enum { INFINI_OPS_SWIGLU_INPUT, INFINI_OPS_SWIGLU_GATE, INFINI_OPS_SWIGLU_OUT };
#define INFINI_OPS_SILU_AND_MUL_OPERATOR "silu_and_mul"
enum { INFINI_OPS_SILU_AND_MUL_INPUT, INFINI_OPS_SILU_AND_MUL_OUT };
#define INFINI_OPS_GELU_AND_MUL_OPERATOR "gelu_and_mul"
enum { INFINI_OPS_GELU_AND_MUL_INPUT, INFINI_OPS_GELU_AND_MUL_APPROXIMATE, INFINI_OPS_GELU_AND_MUL_OUT };
#define INFINI_OPS_ADD_OPERATOR "add"
enum { INFINI_OPS_ADD_INPUT, INFINI_OPS_ADD_OTHER, INFINI_OPS_ADD_ALPHA, INFINI_OPS_ADD_OUT };
#define INFINI_OPS_SUB_OPERATOR "sub"
enum { INFINI_OPS_SUB_INPUT, INFINI_OPS_SUB_OTHER, INFINI_OPS_SUB_ALPHA, INFINI_OPS_SUB_OUT };
#define INFINI_OPS_MUL_OPERATOR "mul"
enum { INFINI_OPS_MUL_INPUT, INFINI_OPS_MUL_OTHER, INFINI_OPS_MUL_OUT };
#define INFINI_OPS_DIV_OPERATOR "div"
enum { INFINI_OPS_DIV_INPUT, INFINI_OPS_DIV_OTHER, INFINI_OPS_DIV_ROUNDING_MODE, INFINI_OPS_DIV_OUT };
#define INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_OPERATOR "scaled_dot_product_attention"
enum { INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_QUERY, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_KEY, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_VALUE, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_ATTN_MASK, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_DROPOUT_P, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_IS_CAUSAL, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_SCALE, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_ENABLE_GQA, INFINI_OPS_SCALED_DOT_PRODUCT_ATTENTION_OUT };
#define INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_OPERATOR "flash_attn_varlen_func"
enum { INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_Q, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_K, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_V, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_CU_SEQLENS_Q, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_CU_SEQLENS_K, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_ALIBI_SLOPES, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_BLOCK_TABLE, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_MAX_SEQLEN_Q, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_MAX_SEQLEN_K, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_DROPOUT_P, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_SOFTMAX_SCALE, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_CAUSAL, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_WINDOW_SIZE, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_SOFTCAP, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_DETERMINISTIC, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_RETURN_ATTN_PROBS, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_OUT, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_SOFTMAX_LSE, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_S_DMASK, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_SINKS, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_K_DESCALE, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_V_DESCALE, INFINI_OPS_FLASH_ATTN_VARLEN_FUNC_SEQUSED_K };
#define INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_OPERATOR "flash_attn_with_kvcache"
enum { INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_Q, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_K_CACHE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_V_CACHE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_K, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_V, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_ROTARY_COS, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_ROTARY_SIN, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_CACHE_SEQLENS, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_CACHE_BATCH_IDX, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_CACHE_LEFTPAD, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_BLOCK_TABLE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_ALIBI_SLOPES, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_SOFTMAX_SCALE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_CAUSAL, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_WINDOW_SIZE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_SOFTCAP, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_ROTARY_INTERLEAVED, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_NUM_SPLITS, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_RETURN_SOFTMAX_LSE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_OUT, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_SOFTMAX_LSE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_SINKS, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_K_DESCALE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_V_DESCALE, INFINI_OPS_FLASH_ATTN_WITH_KVCACHE_TREE_MASK };
#define INFINI_OPS_MERGE_ATTN_STATES_OPERATOR "merge_attn_states"
enum { INFINI_OPS_MERGE_ATTN_STATES_A, INFINI_OPS_MERGE_ATTN_STATES_A_LSE, INFINI_OPS_MERGE_ATTN_STATES_B, INFINI_OPS_MERGE_ATTN_STATES_B_LSE, INFINI_OPS_MERGE_ATTN_STATES_OUT, INFINI_OPS_MERGE_ATTN_STATES_LSE };
#define INFINI_OPS_EMBEDDING_OPERATOR "embedding"
enum { INFINI_OPS_EMBEDDING_INPUT, INFINI_OPS_EMBEDDING_WEIGHT, INFINI_OPS_EMBEDDING_PADDING_IDX, INFINI_OPS_EMBEDDING_MAX_NORM, INFINI_OPS_EMBEDDING_NORM_TYPE, INFINI_OPS_EMBEDDING_SCALE_GRAD_BY_FREQ, INFINI_OPS_EMBEDDING_SPARSE, INFINI_OPS_EMBEDDING_OUT };
#define INFINI_OPS_FUSED_ROTARY_OPERATOR "fused_rotary"
enum { INFINI_OPS_FUSED_ROTARY_QUERY, INFINI_OPS_FUSED_ROTARY_KEY, INFINI_OPS_FUSED_ROTARY_COS, INFINI_OPS_FUSED_ROTARY_SIN, INFINI_OPS_FUSED_ROTARY_INTERLEAVED, INFINI_OPS_FUSED_ROTARY_QUERY_WEIGHT, INFINI_OPS_FUSED_ROTARY_KEY_WEIGHT, INFINI_OPS_FUSED_ROTARY_EPS, INFINI_OPS_FUSED_ROTARY_WEIGHT_OFFSET, INFINI_OPS_FUSED_ROTARY_VALUE, INFINI_OPS_FUSED_ROTARY_SLOT_MAPPING, INFINI_OPS_FUSED_ROTARY_KEY_CACHE, INFINI_OPS_FUSED_ROTARY_VALUE_CACHE, INFINI_OPS_FUSED_ROTARY_QUERY_OUT, INFINI_OPS_FUSED_ROTARY_KEY_OUT };
#define INFINI_OPS_RESHAPE_AND_CACHE_FLASH_OPERATOR "reshape_and_cache_flash"
enum { INFINI_OPS_RESHAPE_AND_CACHE_FLASH_KEY, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_VALUE, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_SLOT_MAPPING, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_K_SCALE, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_V_SCALE, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_KV_CACHE_DTYPE, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_KEY_CACHE, INFINI_OPS_RESHAPE_AND_CACHE_FLASH_VALUE_CACHE };
#define INFINI_OPS_CONCAT_AND_CACHE_MLA_OPERATOR "concat_and_cache_mla"
enum { INFINI_OPS_CONCAT_AND_CACHE_MLA_KV_C, INFINI_OPS_CONCAT_AND_CACHE_MLA_K_PE, INFINI_OPS_CONCAT_AND_CACHE_MLA_KV_CACHE, INFINI_OPS_CONCAT_AND_CACHE_MLA_SLOT_MAPPING, INFINI_OPS_CONCAT_AND_CACHE_MLA_KV_CACHE_DTYPE, INFINI_OPS_CONCAT_AND_CACHE_MLA_SCALE };
#define INFINI_OPS_GEMM_OPERATOR "gemm"
enum { INFINI_OPS_GEMM_A, INFINI_OPS_GEMM_B, INFINI_OPS_GEMM_C, INFINI_OPS_GEMM_ALPHA, INFINI_OPS_GEMM_BETA, INFINI_OPS_GEMM_TRANS_A, INFINI_OPS_GEMM_TRANS_B, INFINI_OPS_GEMM_Y };
#define INFINI_OPS_MATMUL_OPERATOR "matmul"
enum { INFINI_OPS_MATMUL_INPUT, INFINI_OPS_MATMUL_OTHER, INFINI_OPS_MATMUL_OUT };
#define INFINI_OPS_MM_OPERATOR "mm"
enum { INFINI_OPS_MM_INPUT, INFINI_OPS_MM_MAT2, INFINI_OPS_MM_OUT };
#define INFINI_OPS_BMM_OPERATOR "bmm"
enum { INFINI_OPS_BMM_INPUT, INFINI_OPS_BMM_MAT2, INFINI_OPS_BMM_OUT };
#define INFINI_OPS_ADDMM_OPERATOR "addmm"
enum { INFINI_OPS_ADDMM_INPUT, INFINI_OPS_ADDMM_MAT1, INFINI_OPS_ADDMM_MAT2, INFINI_OPS_ADDMM_BETA, INFINI_OPS_ADDMM_ALPHA, INFINI_OPS_ADDMM_OUT };
#define INFINI_OPS_LINEAR_OPERATOR "linear"
enum { INFINI_OPS_LINEAR_INPUT, INFINI_OPS_LINEAR_WEIGHT, INFINI_OPS_LINEAR_BIAS, INFINI_OPS_LINEAR_OUT };
#define INFINI_OPS_TOPK_SOFTMAX_OPERATOR "topk_softmax"
enum { INFINI_OPS_TOPK_SOFTMAX_GATING_OUTPUT, INFINI_OPS_TOPK_SOFTMAX_BIAS, INFINI_OPS_TOPK_SOFTMAX_IS_PADDING, INFINI_OPS_TOPK_SOFTMAX_RENORMALIZE, INFINI_OPS_TOPK_SOFTMAX_TOPK_WEIGHTS, INFINI_OPS_TOPK_SOFTMAX_TOPK_INDICES, INFINI_OPS_TOPK_SOFTMAX_TOKEN_EXPERT_INDICES, INFINI_OPS_TOPK_SOFTMAX_TOPK };
#define INFINI_OPS_TOPK_SIGMOID_OPERATOR "topk_sigmoid"
enum { INFINI_OPS_TOPK_SIGMOID_GATING_OUTPUT, INFINI_OPS_TOPK_SIGMOID_E_SCORE_CORRECTION_BIAS, INFINI_OPS_TOPK_SIGMOID_IS_PADDING, INFINI_OPS_TOPK_SIGMOID_RENORMALIZE, INFINI_OPS_TOPK_SIGMOID_ROUTED_SCALING_FACTOR, INFINI_OPS_TOPK_SIGMOID_TOPK_WEIGHTS, INFINI_OPS_TOPK_SIGMOID_TOPK_IDS, INFINI_OPS_TOPK_SIGMOID_TOKEN_EXPERT_INDICES, INFINI_OPS_TOPK_SIGMOID_TOPK };
#define INFINI_OPS_GROUPED_TOPK_OPERATOR "grouped_topk"
enum { INFINI_OPS_GROUPED_TOPK_SCORES, INFINI_OPS_GROUPED_TOPK_BIAS, INFINI_OPS_GROUPED_TOPK_NUM_EXPERT_GROUP, INFINI_OPS_GROUPED_TOPK_TOPK_GROUP, INFINI_OPS_GROUPED_TOPK_TOPK, INFINI_OPS_GROUPED_TOPK_RENORMALIZE, INFINI_OPS_GROUPED_TOPK_ROUTED_SCALING_FACTOR, INFINI_OPS_GROUPED_TOPK_SCORING_FUNC, INFINI_OPS_GROUPED_TOPK_TOPK_VALUES, INFINI_OPS_GROUPED_TOPK_TOPK_INDICES };
#define INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_OPERATOR "moe_align_block_size"
enum { INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_TOPK_IDS, INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_EXPERT_MAP, INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_NUM_EXPERTS, INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_BLOCK_SIZE, INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_SORTED_TOKEN_IDS, INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_EXPERTS_IDS, INFINI_OPS_MOE_ALIGN_BLOCK_SIZE_NUM_TOKENS_POST_PAD };
#define INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_OPERATOR "get_cutlass_moe_mm_data"
enum { INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_TOPK_IDS, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_NUM_EXPERTS, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_N, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_K, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_IS_GATED, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_EXPERT_OFFSETS, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_PROBLEM_SIZES1, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_PROBLEM_SIZES2, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_INPUT_PERMUTATION, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_OUTPUT_PERMUTATION, INFINI_OPS_GET_CUTLASS_MOE_MM_DATA_BLOCKSCALE_OFFSETS };
#define INFINI_OPS_MOE_SUM_OPERATOR "moe_sum"
enum { INFINI_OPS_MOE_SUM_INPUT, INFINI_OPS_MOE_SUM_TOPK_IDS, INFINI_OPS_MOE_SUM_EXPERT_MAP, INFINI_OPS_MOE_SUM_OUTPUT };
#define INFINI_OPS_FUSED_EXPERTS_OPERATOR "fused_experts"
enum { INFINI_OPS_FUSED_EXPERTS_HIDDEN_STATES, INFINI_OPS_FUSED_EXPERTS_W1, INFINI_OPS_FUSED_EXPERTS_W2, INFINI_OPS_FUSED_EXPERTS_TOPK_WEIGHTS, INFINI_OPS_FUSED_EXPERTS_TOPK_IDS, INFINI_OPS_FUSED_EXPERTS_ACTIVATION, INFINI_OPS_FUSED_EXPERTS_EXPERT_MAP, INFINI_OPS_FUSED_EXPERTS_W1_BIAS, INFINI_OPS_FUSED_EXPERTS_W2_BIAS, INFINI_OPS_FUSED_EXPERTS_INTERLEAVED, INFINI_OPS_FUSED_EXPERTS_LIMIT, INFINI_OPS_FUSED_EXPERTS_ALPHA, INFINI_OPS_FUSED_EXPERTS_RESIDUAL, INFINI_OPS_FUSED_EXPERTS_OUT };
#define INFINI_OPS_GROUPED_MM_OPERATOR "grouped_mm"
enum { INFINI_OPS_GROUPED_MM_MAT_A, INFINI_OPS_GROUPED_MM_MAT_B, INFINI_OPS_GROUPED_MM_OFFS, INFINI_OPS_GROUPED_MM_OUT };
#define INFINI_OPS_CAST_OPERATOR "cast"
enum { INFINI_OPS_CAST_INPUT, INFINI_OPS_CAST_OUT };
#define INFINI_OPS_COPY_OPERATOR "copy"
enum { INFINI_OPS_COPY_SRC, INFINI_OPS_COPY_NON_BLOCKING, INFINI_OPS_COPY_OUT };
#define INFINI_OPS_FILL_OPERATOR "fill"
enum { INFINI_OPS_FILL_INPUT, INFINI_OPS_FILL_VALUE, INFINI_OPS_FILL_OUT };
#define INFINI_OPS_CAT_OPERATOR "cat"
enum { INFINI_OPS_CAT_TENSORS, INFINI_OPS_CAT_DIM, INFINI_OPS_CAT_OUT };
#define INFINI_OPS_RMS_NORM_OPERATOR "rms_norm"
enum { INFINI_OPS_RMS_NORM_INPUT, INFINI_OPS_RMS_NORM_WEIGHT, INFINI_OPS_RMS_NORM_EPS, INFINI_OPS_RMS_NORM_OUT, INFINI_OPS_RMS_NORM_WEIGHT_OFFSET };
#define INFINI_OPS_ADD_RMS_NORM_OPERATOR "add_rms_norm"
enum { INFINI_OPS_ADD_RMS_NORM_INPUT, INFINI_OPS_ADD_RMS_NORM_RESIDUAL, INFINI_OPS_ADD_RMS_NORM_WEIGHT, INFINI_OPS_ADD_RMS_NORM_EPS, INFINI_OPS_ADD_RMS_NORM_OUT, INFINI_OPS_ADD_RMS_NORM_RESIDUAL_OUT };
#define INFINI_OPS_FUSED_ADD_RMS_NORM_OPERATOR "fused_add_rms_norm"
enum { INFINI_OPS_FUSED_ADD_RMS_NORM_INPUT, INFINI_OPS_FUSED_ADD_RMS_NORM_RESIDUAL, INFINI_OPS_FUSED_ADD_RMS_NORM_WEIGHT, INFINI_OPS_FUSED_ADD_RMS_NORM_EPSILON };
#define INFINI_OPS_LAYER_NORM_OPERATOR "layer_norm"
enum { INFINI_OPS_LAYER_NORM_INPUT, INFINI_OPS_LAYER_NORM_WEIGHT, INFINI_OPS_LAYER_NORM_BIAS, INFINI_OPS_LAYER_NORM_EPS, INFINI_OPS_LAYER_NORM_OUT, INFINI_OPS_LAYER_NORM_NORMALIZED_SHAPE };
#define INFINI_OPS_FUSED_LINEAR_OPERATOR "fused_linear"
enum { INFINI_OPS_FUSED_LINEAR_INPUT, INFINI_OPS_FUSED_LINEAR_WEIGHT, INFINI_OPS_FUSED_LINEAR_BIAS, INFINI_OPS_FUSED_LINEAR_RESIDUAL, INFINI_OPS_FUSED_LINEAR_NORM_WEIGHT, INFINI_OPS_FUSED_LINEAR_EPS, INFINI_OPS_FUSED_LINEAR_WEIGHT_OFFSET, INFINI_OPS_FUSED_LINEAR_CONSTANT_WEIGHTS, INFINI_OPS_FUSED_LINEAR_OUT };
#define INFINI_OPS_GATED_LINEAR_OPERATOR "gated_linear"
enum { INFINI_OPS_GATED_LINEAR_INPUT, INFINI_OPS_GATED_LINEAR_GATE_WEIGHT, INFINI_OPS_GATED_LINEAR_UP_WEIGHT, INFINI_OPS_GATED_LINEAR_GATE_BIAS, INFINI_OPS_GATED_LINEAR_UP_BIAS, INFINI_OPS_GATED_LINEAR_ACTIVATION, INFINI_OPS_GATED_LINEAR_NORM_WEIGHT, INFINI_OPS_GATED_LINEAR_EPS, INFINI_OPS_GATED_LINEAR_WEIGHT_OFFSET, INFINI_OPS_GATED_LINEAR_CONSTANT_WEIGHTS, INFINI_OPS_GATED_LINEAR_OUT };
#define INFINI_OPS_QKV_LINEAR_OPERATOR "qkv_linear"
enum { INFINI_OPS_QKV_LINEAR_INPUT, INFINI_OPS_QKV_LINEAR_Q_WEIGHT, INFINI_OPS_QKV_LINEAR_K_WEIGHT, INFINI_OPS_QKV_LINEAR_V_WEIGHT, INFINI_OPS_QKV_LINEAR_Q_BIAS, INFINI_OPS_QKV_LINEAR_K_BIAS, INFINI_OPS_QKV_LINEAR_V_BIAS, INFINI_OPS_QKV_LINEAR_NORM_WEIGHT, INFINI_OPS_QKV_LINEAR_EPS, INFINI_OPS_QKV_LINEAR_WEIGHT_OFFSET, INFINI_OPS_QKV_LINEAR_CONSTANT_WEIGHTS, INFINI_OPS_QKV_LINEAR_Q, INFINI_OPS_QKV_LINEAR_K, INFINI_OPS_QKV_LINEAR_V };
#define INFINI_OPS_DEQUANTIZED_LINEAR_OPERATOR "dequantized_linear"
enum { INFINI_OPS_DEQUANTIZED_LINEAR_INPUT, INFINI_OPS_DEQUANTIZED_LINEAR_CODES, INFINI_OPS_DEQUANTIZED_LINEAR_SCALES, INFINI_OPS_DEQUANTIZED_LINEAR_ZEROS, INFINI_OPS_DEQUANTIZED_LINEAR_ORDER, INFINI_OPS_DEQUANTIZED_LINEAR_FACTOR, INFINI_OPS_DEQUANTIZED_LINEAR_BIAS, INFINI_OPS_DEQUANTIZED_LINEAR_FORMAT, INFINI_OPS_DEQUANTIZED_LINEAR_GROUP_SIZE, INFINI_OPS_DEQUANTIZED_LINEAR_BLOCK_ROWS, INFINI_OPS_DEQUANTIZED_LINEAR_OUT };
#define INFINI_OPS_DEQUANTIZED_EXPERTS_OPERATOR "dequantized_experts"
enum { INFINI_OPS_DEQUANTIZED_EXPERTS_HIDDEN_STATES, INFINI_OPS_DEQUANTIZED_EXPERTS_W1, INFINI_OPS_DEQUANTIZED_EXPERTS_W2, INFINI_OPS_DEQUANTIZED_EXPERTS_TOPK_WEIGHTS, INFINI_OPS_DEQUANTIZED_EXPERTS_TOPK_IDS, INFINI_OPS_DEQUANTIZED_EXPERTS_ACTIVATION, INFINI_OPS_DEQUANTIZED_EXPERTS_EXPERT_MAP, INFINI_OPS_DEQUANTIZED_EXPERTS_W1_BIAS, INFINI_OPS_DEQUANTIZED_EXPERTS_W2_BIAS, INFINI_OPS_DEQUANTIZED_EXPERTS_INTERLEAVED, INFINI_OPS_DEQUANTIZED_EXPERTS_LIMIT, INFINI_OPS_DEQUANTIZED_EXPERTS_ALPHA, INFINI_OPS_DEQUANTIZED_EXPERTS_RESIDUAL, INFINI_OPS_DEQUANTIZED_EXPERTS_W1_SCALES, INFINI_OPS_DEQUANTIZED_EXPERTS_W2_SCALES, INFINI_OPS_DEQUANTIZED_EXPERTS_W1_ZEROS, INFINI_OPS_DEQUANTIZED_EXPERTS_W2_ZEROS, INFINI_OPS_DEQUANTIZED_EXPERTS_W1_FACTOR, INFINI_OPS_DEQUANTIZED_EXPERTS_W2_FACTOR, INFINI_OPS_DEQUANTIZED_EXPERTS_FORMAT, INFINI_OPS_DEQUANTIZED_EXPERTS_W1_GROUP_SIZE, INFINI_OPS_DEQUANTIZED_EXPERTS_W2_GROUP_SIZE, INFINI_OPS_DEQUANTIZED_EXPERTS_W1_BLOCK_ROWS, INFINI_OPS_DEQUANTIZED_EXPERTS_W2_BLOCK_ROWS, INFINI_OPS_DEQUANTIZED_EXPERTS_OUT };
#define INFINI_OPS_MOE_WNA16_GEMM_OPERATOR "moe_wna16_gemm"
enum { INFINI_OPS_MOE_WNA16_GEMM_INPUT, INFINI_OPS_MOE_WNA16_GEMM_B_QWEIGHT, INFINI_OPS_MOE_WNA16_GEMM_B_SCALES, INFINI_OPS_MOE_WNA16_GEMM_B_QZEROS, INFINI_OPS_MOE_WNA16_GEMM_TOPK_WEIGHTS, INFINI_OPS_MOE_WNA16_GEMM_SORTED_TOKEN_IDS, INFINI_OPS_MOE_WNA16_GEMM_EXPERT_IDS, INFINI_OPS_MOE_WNA16_GEMM_NUM_TOKENS_POST_PAD, INFINI_OPS_MOE_WNA16_GEMM_TOP_K, INFINI_OPS_MOE_WNA16_GEMM_BLOCK_SIZE_M, INFINI_OPS_MOE_WNA16_GEMM_BLOCK_SIZE_N, INFINI_OPS_MOE_WNA16_GEMM_BLOCK_SIZE_K, INFINI_OPS_MOE_WNA16_GEMM_BIT, INFINI_OPS_MOE_WNA16_GEMM_OUTPUT };
#define INFINI_OPS_SCALED_FP8_QUANT_OPERATOR "scaled_fp8_quant"
enum { INFINI_OPS_SCALED_FP8_QUANT_INPUT, INFINI_OPS_SCALED_FP8_QUANT_SCALE, INFINI_OPS_SCALED_FP8_QUANT_USE_PER_TOKEN_IF_DYNAMIC, INFINI_OPS_SCALED_FP8_QUANT_OUT, INFINI_OPS_SCALED_FP8_QUANT_OUT_SCALE };
#define INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_OPERATOR "per_token_group_quant_fp8"
enum { INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_X, INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_GROUP_SIZE, INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_EPS, INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_USE_UE8M0, INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_GATE, INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_OUT, INFINI_OPS_PER_TOKEN_GROUP_QUANT_FP8_OUT_SCALE };
#define INFINI_OPS_W8A8_BLOCK_SCALED_MM_OPERATOR "w8a8_block_scaled_mm"
enum { INFINI_OPS_W8A8_BLOCK_SCALED_MM_A, INFINI_OPS_W8A8_BLOCK_SCALED_MM_B, INFINI_OPS_W8A8_BLOCK_SCALED_MM_AS, INFINI_OPS_W8A8_BLOCK_SCALED_MM_BS, INFINI_OPS_W8A8_BLOCK_SCALED_MM_BLOCK_SIZE, INFINI_OPS_W8A8_BLOCK_SCALED_MM_OUT };
#define INFINI_OPS_CUTLASS_SCALED_MM_OPERATOR "cutlass_scaled_mm"
enum { INFINI_OPS_CUTLASS_SCALED_MM_A, INFINI_OPS_CUTLASS_SCALED_MM_B, INFINI_OPS_CUTLASS_SCALED_MM_SCALE_A, INFINI_OPS_CUTLASS_SCALED_MM_SCALE_B, INFINI_OPS_CUTLASS_SCALED_MM_BIAS, INFINI_OPS_CUTLASS_SCALED_MM_OUT };
#define INFINI_OPS_GPTQ_MARLIN_REPACK_OPERATOR "gptq_marlin_repack"
enum { INFINI_OPS_GPTQ_MARLIN_REPACK_B_Q_WEIGHT, INFINI_OPS_GPTQ_MARLIN_REPACK_PERM, INFINI_OPS_GPTQ_MARLIN_REPACK_SIZE_K, INFINI_OPS_GPTQ_MARLIN_REPACK_SIZE_N, INFINI_OPS_GPTQ_MARLIN_REPACK_NUM_BITS, INFINI_OPS_GPTQ_MARLIN_REPACK_IS_A_8BIT, INFINI_OPS_GPTQ_MARLIN_REPACK_OUT };
#define INFINI_OPS_AWQ_MARLIN_REPACK_OPERATOR "awq_marlin_repack"
enum { INFINI_OPS_AWQ_MARLIN_REPACK_B_Q_WEIGHT, INFINI_OPS_AWQ_MARLIN_REPACK_SIZE_K, INFINI_OPS_AWQ_MARLIN_REPACK_SIZE_N, INFINI_OPS_AWQ_MARLIN_REPACK_NUM_BITS, INFINI_OPS_AWQ_MARLIN_REPACK_IS_A_8BIT, INFINI_OPS_AWQ_MARLIN_REPACK_OUT };
#define INFINI_OPS_GATED_DELTA_RULE_OPERATOR "gated_delta_rule"
enum { INFINI_OPS_GATED_DELTA_RULE_Q, INFINI_OPS_GATED_DELTA_RULE_K, INFINI_OPS_GATED_DELTA_RULE_V, INFINI_OPS_GATED_DELTA_RULE_G, INFINI_OPS_GATED_DELTA_RULE_BETA, INFINI_OPS_GATED_DELTA_RULE_STATE, INFINI_OPS_GATED_DELTA_RULE_OUT, INFINI_OPS_GATED_DELTA_RULE_SCALE, INFINI_OPS_GATED_DELTA_RULE_USE_QK_L2NORM, INFINI_OPS_GATED_DELTA_RULE_A_LOG, INFINI_OPS_GATED_DELTA_RULE_DT_BIAS, INFINI_OPS_GATED_DELTA_RULE_CU_SEQLENS, INFINI_OPS_GATED_DELTA_RULE_STATE_INDICES, INFINI_OPS_GATED_DELTA_RULE_HAS_INITIAL_STATE };
#define INFINI_OPS_CAUSAL_CONV1D_OPERATOR "causal_conv1d"
enum { INFINI_OPS_CAUSAL_CONV1D_X, INFINI_OPS_CAUSAL_CONV1D_WEIGHT, INFINI_OPS_CAUSAL_CONV1D_BIAS, INFINI_OPS_CAUSAL_CONV1D_STATE, INFINI_OPS_CAUSAL_CONV1D_OUT, INFINI_OPS_CAUSAL_CONV1D_ACTIVATION, INFINI_OPS_CAUSAL_CONV1D_CU_SEQLENS, INFINI_OPS_CAUSAL_CONV1D_STATE_INDICES, INFINI_OPS_CAUSAL_CONV1D_HAS_INITIAL_STATE };
#define INFINI_OPS_RMS_NORM_GATED_OPERATOR "rms_norm_gated"
enum { INFINI_OPS_RMS_NORM_GATED_X, INFINI_OPS_RMS_NORM_GATED_G, INFINI_OPS_RMS_NORM_GATED_WEIGHT, INFINI_OPS_RMS_NORM_GATED_BIAS, INFINI_OPS_RMS_NORM_GATED_EPS, INFINI_OPS_RMS_NORM_GATED_OUT };
#define INFINI_OPS_ARGMAX_OPERATOR "argmax"
enum { INFINI_OPS_ARGMAX_INPUT, INFINI_OPS_ARGMAX_DIM, INFINI_OPS_ARGMAX_KEEPDIM, INFINI_OPS_ARGMAX_OUT };
#define INFINI_OPS_ROTARY_EMBEDDING_OPERATOR "rotary_embedding"
enum { INFINI_OPS_ROTARY_EMBEDDING_POSITIONS, INFINI_OPS_ROTARY_EMBEDDING_QUERY, INFINI_OPS_ROTARY_EMBEDDING_KEY, INFINI_OPS_ROTARY_EMBEDDING_COS_SIN_CACHE, INFINI_OPS_ROTARY_EMBEDDING_HEAD_SIZE, INFINI_OPS_ROTARY_EMBEDDING_IS_NEOX, INFINI_OPS_ROTARY_EMBEDDING_ROPE_DIM_OFFSET, INFINI_OPS_ROTARY_EMBEDDING_INVERSE, INFINI_OPS_ROTARY_EMBEDDING_MROPE_SECTION, INFINI_OPS_ROTARY_EMBEDDING_MROPE_INTERLEAVED };
#define INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_OPERATOR "top_k_top_p_sampling_from_logits"
enum { INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_LOGITS, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_TOP_K, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_TOP_P, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_INDICES, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_FILTER_APPLY_ORDER, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_DETERMINISTIC, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_CHECK_NAN, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_SEED, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_OFFSET, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_OUT, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_TEMPERATURE, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_MIN_P, INFINI_OPS_TOP_K_TOP_P_SAMPLING_FROM_LOGITS_BATCH_INVARIANT };
#define INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_OPERATOR "top_k_top_p_probs_from_logits"
enum { INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_LOGITS, INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_TOP_K, INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_TOP_P, INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_FILTER_APPLY_ORDER, INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_OUT, INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_TEMPERATURE, INFINI_OPS_TOP_K_TOP_P_PROBS_FROM_LOGITS_MIN_P };
#define INFINI_OPS_APPLY_PENALTIES_OPERATOR "apply_penalties"
enum { INFINI_OPS_APPLY_PENALTIES_LOGITS, INFINI_OPS_APPLY_PENALTIES_PROMPT_TOKENS, INFINI_OPS_APPLY_PENALTIES_OUTPUT_TOKENS, INFINI_OPS_APPLY_PENALTIES_PRESENCE, INFINI_OPS_APPLY_PENALTIES_FREQUENCY, INFINI_OPS_APPLY_PENALTIES_REPETITION, INFINI_OPS_APPLY_PENALTIES_OUT };
#define INFINI_OPS_COMPUTE_TOKEN_LOGPROBS_OPERATOR "compute_token_logprobs"
enum { INFINI_OPS_COMPUTE_TOKEN_LOGPROBS_LOGITS, INFINI_OPS_COMPUTE_TOKEN_LOGPROBS_TOKEN_IDS, INFINI_OPS_COMPUTE_TOKEN_LOGPROBS_OUT };
#define INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_OPERATOR "chain_speculative_sampling"
enum { INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_DRAFT_PROBS, INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_DRAFT_TOKEN_IDS, INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_TARGET_PROBS, INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_SEED, INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_OFFSET, INFINI_OPS_CHAIN_SPECULATIVE_SAMPLING_OUT };
#define INFINI_OPS_SOFTMAX_OPERATOR "softmax"
enum { INFINI_OPS_SOFTMAX_INPUT, INFINI_OPS_SOFTMAX_DIM, INFINI_OPS_SOFTMAX_DTYPE, INFINI_OPS_SOFTMAX_OUT };
#define INFINI_OPS_SCALED_SOFTMAX_OPERATOR "scaled_softmax"
enum { INFINI_OPS_SCALED_SOFTMAX_INPUT, INFINI_OPS_SCALED_SOFTMAX_SCALE, INFINI_OPS_SCALED_SOFTMAX_OUT };
#define INFINI_OPS_CAUSAL_SOFTMAX_OPERATOR "causal_softmax"
enum { INFINI_OPS_CAUSAL_SOFTMAX_INPUT, INFINI_OPS_CAUSAL_SOFTMAX_OUT };
#define INFINI_OPS_RMS_NORM_BACKWARD_OPERATOR "rms_norm_backward"
enum { INFINI_OPS_RMS_NORM_BACKWARD_GRAD, INFINI_OPS_RMS_NORM_BACKWARD_INPUT, INFINI_OPS_RMS_NORM_BACKWARD_WEIGHT, INFINI_OPS_RMS_NORM_BACKWARD_EPS, INFINI_OPS_RMS_NORM_BACKWARD_WEIGHT_OFFSET, INFINI_OPS_RMS_NORM_BACKWARD_RESIDUAL_GRAD, INFINI_OPS_RMS_NORM_BACKWARD_INPUT_GRAD, INFINI_OPS_RMS_NORM_BACKWARD_WEIGHT_GRAD };
#define INFINI_OPS_LAYER_NORM_BACKWARD_OPERATOR "layer_norm_backward"
enum { INFINI_OPS_LAYER_NORM_BACKWARD_GRAD, INFINI_OPS_LAYER_NORM_BACKWARD_INPUT, INFINI_OPS_LAYER_NORM_BACKWARD_WEIGHT, INFINI_OPS_LAYER_NORM_BACKWARD_BIAS, INFINI_OPS_LAYER_NORM_BACKWARD_EPS, INFINI_OPS_LAYER_NORM_BACKWARD_INPUT_GRAD, INFINI_OPS_LAYER_NORM_BACKWARD_WEIGHT_GRAD, INFINI_OPS_LAYER_NORM_BACKWARD_BIAS_GRAD };
#define INFINI_OPS_GATED_ACTIVATION_BACKWARD_OPERATOR "gated_activation_backward"
enum { INFINI_OPS_GATED_ACTIVATION_BACKWARD_GRAD, INFINI_OPS_GATED_ACTIVATION_BACKWARD_INPUT, INFINI_OPS_GATED_ACTIVATION_BACKWARD_GATE, INFINI_OPS_GATED_ACTIVATION_BACKWARD_ACTIVATION, INFINI_OPS_GATED_ACTIVATION_BACKWARD_INPUT_GRAD, INFINI_OPS_GATED_ACTIVATION_BACKWARD_GATE_GRAD };
#define INFINI_OPS_SOFTMAX_BACKWARD_OPERATOR "softmax_backward"
enum { INFINI_OPS_SOFTMAX_BACKWARD_GRAD, INFINI_OPS_SOFTMAX_BACKWARD_RESULT, INFINI_OPS_SOFTMAX_BACKWARD_DIM, INFINI_OPS_SOFTMAX_BACKWARD_SCALE, INFINI_OPS_SOFTMAX_BACKWARD_CAUSAL, INFINI_OPS_SOFTMAX_BACKWARD_OUT };
#define INFINI_OPS_EMBEDDING_BACKWARD_OPERATOR "embedding_backward"
enum { INFINI_OPS_EMBEDDING_BACKWARD_GRAD, INFINI_OPS_EMBEDDING_BACKWARD_INPUT, INFINI_OPS_EMBEDDING_BACKWARD_ROWS, INFINI_OPS_EMBEDDING_BACKWARD_PADDING_IDX, INFINI_OPS_EMBEDDING_BACKWARD_SCALE_GRAD_BY_FREQ, INFINI_OPS_EMBEDDING_BACKWARD_OUT };
#define INFINI_OPS_GROUPED_OUTER_OPERATOR "grouped_outer"
enum { INFINI_OPS_GROUPED_OUTER_MAT_A, INFINI_OPS_GROUPED_OUTER_MAT_B, INFINI_OPS_GROUPED_OUTER_OFFS, INFINI_OPS_GROUPED_OUTER_OUT };
#define INFINI_OPS_FLASH_ATTN_BACKWARD_OPERATOR "flash_attn_backward"
enum { INFINI_OPS_FLASH_ATTN_BACKWARD_GRAD, INFINI_OPS_FLASH_ATTN_BACKWARD_Q, INFINI_OPS_FLASH_ATTN_BACKWARD_K, INFINI_OPS_FLASH_ATTN_BACKWARD_V, INFINI_OPS_FLASH_ATTN_BACKWARD_RESULT, INFINI_OPS_FLASH_ATTN_BACKWARD_SOFTMAX_LSE, INFINI_OPS_FLASH_ATTN_BACKWARD_CU_SEQLENS_Q, INFINI_OPS_FLASH_ATTN_BACKWARD_CU_SEQLENS_K, INFINI_OPS_FLASH_ATTN_BACKWARD_MAX_SEQLEN_Q, INFINI_OPS_FLASH_ATTN_BACKWARD_MAX_SEQLEN_K, INFINI_OPS_FLASH_ATTN_BACKWARD_ALIBI_SLOPES, INFINI_OPS_FLASH_ATTN_BACKWARD_SOFTMAX_SCALE, INFINI_OPS_FLASH_ATTN_BACKWARD_CAUSAL, INFINI_OPS_FLASH_ATTN_BACKWARD_WINDOW_SIZE, INFINI_OPS_FLASH_ATTN_BACKWARD_SOFTCAP, INFINI_OPS_FLASH_ATTN_BACKWARD_DETERMINISTIC, INFINI_OPS_FLASH_ATTN_BACKWARD_LSE_GRAD, INFINI_OPS_FLASH_ATTN_BACKWARD_Q_GRAD, INFINI_OPS_FLASH_ATTN_BACKWARD_K_GRAD, INFINI_OPS_FLASH_ATTN_BACKWARD_V_GRAD };
#define INFINI_OPS_CROSS_ENTROPY_ROWS_OPERATOR "cross_entropy_rows"
enum { INFINI_OPS_CROSS_ENTROPY_ROWS_LOGITS, INFINI_OPS_CROSS_ENTROPY_ROWS_TARGET, INFINI_OPS_CROSS_ENTROPY_ROWS_GRAD, INFINI_OPS_CROSS_ENTROPY_ROWS_WEIGHT, INFINI_OPS_CROSS_ENTROPY_ROWS_IGNORE_INDEX, INFINI_OPS_CROSS_ENTROPY_ROWS_LABEL_SMOOTHING, INFINI_OPS_CROSS_ENTROPY_ROWS_SOFTCAP, INFINI_OPS_CROSS_ENTROPY_ROWS_LOSSES, INFINI_OPS_CROSS_ENTROPY_ROWS_LOGITS_GRAD };
#define INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_OPERATOR "linear_cross_entropy_rows"
enum { INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_INPUT, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_LINEAR_WEIGHT, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_LINEAR_BIAS, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_TARGET, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_GRAD, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_WEIGHT, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_IGNORE_INDEX, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_LABEL_SMOOTHING, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_SOFTCAP, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_OF_INPUT, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_OF_LINEAR_WEIGHT, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_OF_LINEAR_BIAS, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_LOSSES, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_INPUT_GRAD, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_LINEAR_WEIGHT_GRAD, INFINI_OPS_LINEAR_CROSS_ENTROPY_ROWS_LINEAR_BIAS_GRAD };
#endif
