"""The KL divergence of a model's predictions from those of a frozen teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones.backbone import Backbone, Stock
from backbones.vocabulary_loss import CPU_LOGITS, GPU_LOGITS


def divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return KL(teacher || student), summed over the rows. Both are (rows, classes)."""
    ours = logits.float().log_softmax(-1)
    theirs = teacher_logits.float().log_softmax(-1)
    return F.kl_div(ours, theirs, reduction="sum", log_target=True)


def mlm_divergence(
    student: Backbone, outputs: Tensor, teacher: Backbone, teacher_outputs: Tensor
) -> Tensor:
    """Return the summed `divergence` of two MLM heads, given their (targets, width) inputs.

    The logits are computed in chunks and never stored. Their gradient is the difference between the
    two distributions, so the gradients of the features and the decoder are computed in the same
    pass. This needs access to each head's last layer, which a `Stock` model does not offer.
    """
    if isinstance(student, Stock) or isinstance(teacher, Stock):
        logits = student.mlm_logits(outputs)
        with torch.no_grad():
            wanted = teacher.mlm_logits(teacher_outputs)
        size = min(logits.shape[1], wanted.shape[1])
        return divergence(logits[:, :size], wanted[:, :size])
    features = student.mlm_transform(outputs)
    decoder = student.model.get_output_embeddings()
    teacher_decoder = teacher.model.get_output_embeddings()
    size = min(len(decoder.weight), len(teacher_decoder.weight))  # Either may have spare rows.
    trains = features.requires_grad
    most = CPU_LOGITS if features.is_cpu else GPU_LOGITS
    rows = max(most // (3 * size), 1)

    with torch.no_grad():
        loss = decoder.weight.new_zeros(())
        to_features = []
        to_weight = torch.zeros_like(decoder.weight)
        to_bias = decoder.weight.new_zeros(len(decoder.weight))
        teacher_features = teacher.mlm_transform(teacher_outputs)
        for own, other in zip(features.split(rows), teacher_features.split(rows), strict=True):
            ours = decoder(own)[:, :size].float().log_softmax(1)
            theirs = teacher_decoder(other)[:, :size].float().log_softmax(1)
            wanted = theirs.exp()
            loss += theirs.sub_(ours).mul_(wanted).sum()
            if trains:
                to_logits = ours.exp_().sub_(wanted)
                to_features.append(to_logits @ decoder.weight[:size])
                to_weight[:size] += to_logits.T @ own
                to_bias[:size] += to_logits.sum(0)
    if not trains:
        return loss

    # This surrogate has the same gradient as the loss. Its value is subtracted again.
    linear = (features.float() * torch.cat(to_features)).sum() + (decoder.weight * to_weight).sum()
    if decoder.bias is not None:
        linear = linear + (decoder.bias * to_bias).sum()
    return loss + (linear - linear.detach())
