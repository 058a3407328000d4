"""The parts of the schema that nothing implements yet. They are refused by name, and never ignored."""

from convnet.config.schema import Config, enum_name, set_fields
from convnet.errors import ConvnetError

FIELDS = {
    "Model": "localizer print_weights display polyak_after polyak_queue_size subnet",
    "Layer": "gaussian_dropout max_act_gaussian_dropout gpu_id image_size_t",
    "Edge": """tied_to sample_factor gpu_id grad_check grad_check_num_params grad_check_epsilon kernel_size_t stride_t
        padding_t""",
    "Optimizer": "lbfgs_memory shared_prior shared_prior_cost shared_prior_file",
    "DatasetConfig": "multiplicity",
    "DataStreamConfig": """raw_image_size pca_noise_stddev gpu_id stride parallel_disk_access jitter_raw_image
        random_rotate_max_angle min_scale noise_layer_name avg10_full_image bbox_file context_factor center_on_bbox
        warp_bbox raw_image_size_y raw_image_size_x is_sequence seq_length boundary_file pick_first normalize_local""",
    "FeatureStreamConfig": "average_batches average_online",
}
VALUES = {
    "LossFunction": "HINGE_LINEAR HINGE_QUADRATIC",
    "EdgeType": "UPSAMPLE DOWNSAMPLE RGBTOYUV",
    "Initialization": "SPARSE_GAUSSIAN",
    "OptimizerType": "LBFGS",
    "DataType": "DUMMY IMAGE_RAW SLIDING_WINDOW TXT BOUNDING_BOX CROPS VIDEO_RAW",
}
ONE_FRAME = {("image_size_t", 0), ("image_size_t", -1), ("kernel_size_t", 1)}  # these mean what the default does


def refuse_unbuilt(config: Config) -> None:
    for place, message, field, value in set_fields(config):
        if field.name in FIELDS.get(message.DESCRIPTOR.name, "").split():
            is_scalar = isinstance(value, int | float | str)
            if not is_scalar or (
                value != getattr(type(message)(), field.name) and (field.name, value) not in ONE_FRAME
            ):
                raise ConvnetError(f"{place}the field '{field.name}' is not supported yet; remove it.")
        elif (
            field.enum_type and (name := enum_name(message, field.name)) in VALUES.get(field.enum_type.name, "").split()
        ):
            others = [v.name for v in field.enum_type.values if v.name not in VALUES[field.enum_type.name].split()]
            raise ConvnetError(f"{place}'{field.name}: {name}' is not supported yet; use one of: {', '.join(others)}.")
