"""The subset of caffe.proto that the importer supports, in the notation of `build_message_classes`."""

V1_LAYER_TYPES = """NONE ABSVAL ACCURACY ARGMAX BNLL CONCAT CONTRASTIVE_LOSS CONVOLUTION DATA DECONVOLUTION DROPOUT
    DUMMY_DATA EUCLIDEAN_LOSS ELTWISE EXP FLATTEN HDF5_DATA HDF5_OUTPUT HINGE_LOSS IM2COL IMAGE_DATA INFOGAIN_LOSS
    INNER_PRODUCT LRN MEMORY_DATA MULTINOMIAL_LOGISTIC_LOSS MVN POOLING POWER RELU SIGMOID SIGMOID_CROSS_ENTROPY_LOSS
    SILENCE SOFTMAX SOFTMAX_LOSS SPLIT SLICE TANH WINDOW_DATA THRESHOLD"""
ENUMS = {
    "Phase": "TRAIN TEST",
    "Engine": "DEFAULT CAFFE CUDNN",
    "VarianceNorm": "FAN_IN FAN_OUT AVERAGE",
    "PoolMethod": "MAX AVE STOCHASTIC",
    "RoundMode": "CEIL FLOOR",
    "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "EltwiseOp": "PROD SUM MAX",
    "Normalization": "FULL VALID BATCH_SIZE NONE",
    "Norm": "UNSET L1 L2",
    "ReductionOp": "UNSET SUM ASUM SUMSQ MEAN",
    "BNMode": "LEARN INFERENCE",
    "CodeType": "UNSET CORNER CENTER_SIZE CORNER_SIZE",
    "Database": "LEVELDB LMDB",
    "ShareMode": "STRICT PERMISSIVE",
    "Mode": "CPU GPU",
    "Snapshot": "HDF5 BINARYPROTO",
    "SolverType": "SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM",
    "V1LayerType": V1_LAYER_TYPES,
}
TRANSFORM_FIELDS = "scale:double=1 mirror:bool crop_size:uint32 mean_file:string"
WINDOW_FIELDS = (
    "pad_h:uint32 pad_w:uint32 kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32 engine:Engine"
)
PROJECTION_FIELDS = "num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler"
LAYER_OPTIONS = {  # the fields of each <name>_param
    "accuracy": "top_k:uint32=1 axis:int32=1 ignore_label:int32",
    "argmax": "out_max_val:bool top_k:uint32=1 axis:int32",
    "batch_norm": "use_global_stats:bool moving_average_fraction:double=0.999 eps:double=1e-5",
    "bias": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "clip": "min:double max:double",
    "concat": "axis:int32=1 concat_dim:uint32=1",
    "contrastive_loss": "margin:double=1 legacy_version:bool",
    "convolution": f"""{PROJECTION_FIELDS} {WINDOW_FIELDS} pad:uint32* kernel_size:uint32* stride:uint32*
        dilation:uint32*
        group:uint32=1 axis:int32=1 force_nd_im2col:bool""",
    "crop": "axis:int32=2 offset:uint32*",
    "data": f"{TRANSFORM_FIELDS} source:string batch_size:uint32 backend:Database rand_skip:uint32 prefetch:uint32",
    "dropout": "dropout_ratio:double=0.5",
    "eltwise": "operation:EltwiseOp=SUM coeff:double* stable_prod_grad:bool",
    "elu": "alpha:double=1",
    "embed": f"{PROJECTION_FIELDS} input_dim:uint32",
    "exp": "base:double=-1 scale:double=1 shift:double",
    "flatten": "axis:int32=1 end_axis:int32=-1",
    "hdf5_data": "source:string batch_size:uint32 shuffle:bool",
    "hinge_loss": "norm:Norm=L1",
    "image_data": f"""{TRANSFORM_FIELDS} source:string batch_size:uint32=1 rand_skip:uint32 shuffle:bool
        new_height:uint32
        new_width:uint32 is_color:bool=true root_folder:string""",
    "inner_product": f"{PROJECTION_FIELDS} axis:int32=1 transpose:bool",
    "input": "shape:Shape*",
    "log": "base:double=-1 scale:double=1 shift:double",
    "loss": "ignore_label:int32 normalization:Normalization=VALID normalize:bool",
    "lrn": "local_size:uint32=5 alpha:double=1 beta:double=0.75 norm_region:NormRegion k:double=1 engine:Engine",
    "pooling": f"""{WINDOW_FIELDS} pool:PoolMethod pad:uint32 kernel_size:uint32 stride:uint32=1 global_pooling:bool
        round_mode:RoundMode ceil_mode:bool=true""",
    "power": "power:double=1 scale:double=1 shift:double",
    "prelu": "filler:Filler channel_shared:bool",
    "reduction": "operation:ReductionOp=SUM axis:int32 coeff:double=1",
    "relu": "negative_slope:double engine:Engine",
    "reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
    "sigmoid": "engine:Engine",
    "slice": "axis:int32=1 slice_point:uint32* slice_dim:uint32=1",
    "softmax": "engine:Engine axis:int32=1",
    "swish": "beta:double=1",
    "tanh": "engine:Engine",
    "transform": f"{TRANSFORM_FIELDS} mean_value:double*",
    # Layers of forks:
    "bn": """slope_filler:Filler bias_filler:Filler scale_filler:Filler shift_filler:Filler momentum:double=0.9
        eps:double=1e-5 frozen:bool bn_mode:BNMode engine:Engine""",
    "detection_output": """num_classes:uint32 share_location:bool=true background_label_id:int32 nms_param:Nms
        code_type:CodeType=CORNER variance_encoded_in_target:bool keep_top_k:int32=-1 confidence_threshold:double
        save_output_param:SaveOutput visualize:bool visualize_threshold:double save_file:string""",
    "interp": "height:int32 width:int32 zoom_factor:int32=1 shrink_factor:int32=1 pad_beg:int32 pad_end:int32",
    "norm": "across_spatial:bool=true scale_filler:Filler channel_shared:bool=true eps:double=1e-10",
    "permute": "order:uint32*",
    "prior_box": """min_size:double* max_size:double* aspect_ratio:double* flip:bool=true clip:bool variance:double*
        img_size:uint32 img_h:uint32 img_w:uint32 step:double step_h:double step_w:double offset:double=0.5""",
    "shuffle_channel": "group:uint32=1",
    "upsample": """scale:uint32=2 scale_h:uint32 scale_w:uint32 pad_out_h:bool pad_out_w:bool upsample_h:uint32
        upsample_w:uint32""",
}
LAYER_FIELDS = "name:string bottom:string* top:string* include:Rule* exclude:Rule* loss_weight:double* " + " ".join(
    f"{name}_param:{name}" for name in LAYER_OPTIONS
)
MESSAGES = LAYER_OPTIONS | {
    "Nms": "nms_threshold:double=0.3 top_k:int32 eta:double=1",
    "SaveOutput": """output_directory:string output_name_prefix:string output_format:string label_map_file:string
        name_size_file:string num_test_image:uint32""",
    "Shape": "dim:int64*",
    "Filler": """type:string=constant value:double min:double max:double=1 mean:double std:double=1 sparse:int32=-1
        variance_norm:VarianceNorm""",
    "State": "phase:Phase=TEST level:int32 stage:string*",
    "Rule": "phase:Phase min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "Param": "name:string share_mode:ShareMode lr_mult:double=1 decay_mult:double=1",
    "Layer": f"{LAYER_FIELDS} type:string param:Param* propagate_down:bool* phase:Phase",
    "V1Layer": f"""{LAYER_FIELDS} type:V1LayerType param:string* blob_share_mode:ShareMode* blobs_lr:double*
        weight_decay:double*""",
    "Net": """name:string input:string* input_shape:Shape* input_dim:int32* force_backward:bool state:State
        debug_info:bool layer:Layer* layers:V1Layer*""",
    "Solver": """net:string net_param:Net train_net:string train_net_param:Net test_net:string* test_net_param:Net*
        train_state:State test_state:State* test_iter:int32* test_interval:int32 test_compute_loss:bool
        test_initialization:bool base_lr:double display:int32 average_loss:int32 max_iter:int32 iter_size:int32=1
        lr_policy:string gamma:double power:double momentum:double weight_decay:double regularization_type:string=L2
        stepsize:int32 stepvalue:int32* clip_gradients:double=-1 snapshot:int32 snapshot_prefix:string
        snapshot_diff:bool snapshot_format:Snapshot solver_mode:Mode device_id:int32 random_seed:int64=-1
        type:string=SGD delta:double=1e-8 momentum2:double=0.999 rms_decay:double=0.99 debug_info:bool
        snapshot_after_train:bool solver_type:SolverType layer_wise_reduce:bool weights:string*""",
}
