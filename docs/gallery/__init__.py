"""The classic experiments. `make gallery` runs them, and writes docs/gallery.md and its images."""

from docs.gallery import capacity, decision_boundaries, depth, images, loss_surface, mixtures, optimization
from docs.gallery.experiment import Experiment

EXPERIMENTS_BY_TOPIC = {
    "Decision boundaries": [
        Experiment("two-classes", "Classes that are not linearly separable", decision_boundaries.run_two_classes),
        Experiment("equal-weights", "Symmetric initialization", decision_boundaries.run_equal_weights),
        Experiment("three-classes", "Softmax decision regions", decision_boundaries.compare_softmax_classifiers),
        Experiment("no-activation", "Hidden layers with no activation", decision_boundaries.run_no_activation),
    ],
    "Activations and depth": [
        Experiment("activations", "Activation functions and their derivatives", depth.run_activations),
        Experiment("deep", "Vanishing and exploding gradients", depth.run_deep_network),
    ],
    "The loss surface and optimization": [
        Experiment("quadratic", "The quadratic approximation of the loss", loss_surface.run_quadratic_approximation),
        Experiment("gradient-check", "The gradient check", loss_surface.run_gradient_check),
        Experiment("scales", "Features on different scales", optimization.run_feature_scales),
        Experiment("optimizers", "Convergence of the optimizers", optimization.run_optimizers),
    ],
    "Capacity and regularization": [
        Experiment("sine", "Underfitting and overfitting", capacity.run_sine_regression),
        Experiment("restarts", "Local minima", capacity.run_restarts),
        Experiment("overfitting", "Early stopping, dropout and batch norm", capacity.run_overfitting),
        Experiment("houses", "House prices from one ReLU unit", capacity.run_house_prices),
    ],
    "Images": [
        Experiment("edges", "Edge detection by convolution", images.run_edge_detection),
        Experiment("ball", "Translation invariance", images.run_ball_detection),
        Experiment("digits", "Four methods of obtaining invariance", images.run_digit_invariance),
        Experiment("lenet5", "LeNet-5 on MNIST", images.run_lenet5),
    ],
    "Multimodal targets": [
        Experiment("inverse", "The inverse problem", mixtures.run_inverse_problem),
    ],
}
EXPERIMENTS = {
    experiment.name: experiment for experiments in EXPERIMENTS_BY_TOPIC.values() for experiment in experiments
}
