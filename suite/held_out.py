"""The cases that the thresholds must not be set on, model-labelled by cause."""

from functools import partial
from math import inf, nan

from keras import initializers, layers, ops

import gradwatch as gw
from suite import ingredients as i
from suite import models as m
from suite.case import Case, faulty, jolts, stays_finite
from suite.data import diabetes, digits, text, tumours
from suite.ingredients import AT_ONCE, TOO_FAST, at, using
from suite.mistakes.held_out import INITIALISER, LOWER_RATE, RAISE_RATE, TOO_LARGE, twins
from suite.training import Fit, Gan

adam, nadam = using("Adam", 2e-3), using("Nadam", 4e-3)
sgd, nesterov = using("SGD", 0.05), using("SGD", 0.02, momentum=0.9, nesterov=True)
step_down = i.schedules.PiecewiseConstantDecay([200, 300], [0.2, 2e-3, 2e-5])

HEALTHY = [
    Case("deep_layer_norm", Fit(m.dense(10, "gelu", between=layers.LayerNormalization), adam)),
    Case(
        "deep_batch_norm",
        Fit(m.dense(6, between=layers.BatchNormalization), nesterov, batch_size=128),
    ),
    Case("shallow_sigmoid", Fit(m.dense(2, "sigmoid"), nadam)),
    Case("conv_lion", Fit(m.convolutional(3), using("Lion", 5e-4), steps=250)),
    Case("gru_digits", Fit(m.recurrent("GRU", dropout=0.1), using("RMSprop", 5e-3))),
    Case(
        "stacked_lstm",
        Fit(m.recurrent("LSTM", depth=2), using("SGD", 0.3, momentum=0.9), text, 600),
    ),
    Case(
        "simple_rnn_clipped",
        Fit(m.recurrent("SimpleRNN"), using("Adam", 3e-3, global_clipnorm=5.0), text, 600),
    ),
    Case("attention_sgd", Fit(m.attention(2), nesterov, text, 600)),
    Case(
        "attention_warm_up",
        Fit(m.attention(dropout=0.1), using("AdamW", i.warm_up(5e-3, 100, 300))),
    ),
    Case("embedding_adagrad", Fit(m.embedding(20000), using("Adagrad", 0.3), text, 600)),
    Case("zero_residuals", Fit(m.residual(4), nesterov)),
    Case("gated_residuals_adam", Fit(m.residual(4, gate=1e-5), adam)),
    Case(
        "zero_head_warm_up",
        Fit(
            m.convolutional(),
            using("Adam", i.warm_up(3e-3, 200, 100)),
            steps=280,
            head={"kernel_initializer": "zeros"},
        ),
    ),
    Case("rate_drops", Fit(m.dense(3, "tanh"), using("SGD", step_down), steps=900)),
    Case("converged_binary", Fit(m.dense(), nadam, tumours, 3000)),
    Case(
        "converged_sgd",
        Fit(m.dense(1), using("SGD", 0.2, momentum=0.9), partial(digits, 256), 2000, 256),
    ),
    Case("frozen_body", Fit(m.convolutional(), using("Adam", 1e-2), frozen=["conv0", "conv1"])),
    Case(
        "unfreezing_sgd",
        Fit(
            m.dense(between=layers.BatchNormalization),
            sgd,
            frozen=["dense0"],
            second_optimizer=using("SGD", 1e-4),
        ),
    ),
    Case("float16_default", Fit(m.dense(3), nesterov, steps=200, policy="mixed_float16")),
    Case("batch_of_two", Fit(m.dense(1), adam, tumours, 3000, 2)),
    Case("batch_of_three_regression", Fit(m.dense(1), using("RMSprop", 5e-3), diabetes, 2000, 3)),
    Case(
        "last_batch_of_two",
        Fit(m.dense(between=lambda: layers.Dropout(0.2)), nadam, partial(digits, 1794), 900, 128),
    ),
    Case("house_prices", Fit(m.dense(3), using("Nadam", 0.02), partial(diabetes, 3000), 1200)),
    Case(
        "small_targets",
        Fit(m.dense(1, "tanh"), using("Adam", 3e-3), partial(diabetes, 0.003), 1500),
    ),
    Case("softmax_regression", Fit(m.dense(0), using("Adadelta", 1.0), steps=900)),
    Case("five_steps_attention", Fit(m.attention(), adam, text, 5), stays_finite),
    Case(
        "scaled_updates",
        Fit(
            m.dense(3),
            adam,
            chain=[gw.CheckGradient(), gw.ScaleUpdate(("dense0/.*", 0.01)), gw.SummaryGradient()],
        ),
    ),
    Case("gan_sgd", Gan(using("SGD", 0.02, momentum=0.5), steps=1000)),
]

FAULTY = [
    faulty(
        "sigmoid_6_momentum",
        Fit(m.dense(6, "sigmoid", width=32), using("SGD", 0.01, momentum=0.9)),
        "vanishing",
        "dense0/.*",
        says="sigmoid",
    ),
    faulty(
        "sigmoid_12_rmsprop",
        Fit(m.dense(12, "sigmoid"), using("RMSprop")),
        "vanishing",
        "dense0/.*",
        says="sigmoid",
    ),
    faulty(
        "embedding_under_sigmoids",
        Fit(m.embedding(then=m.dense(7, "sigmoid")), sgd, text),
        "vanishing",
        "(embedding|dense0)/.*",
        says="sigmoid",
    ),
    faulty(
        "relu_30",
        Fit(m.dense(30, width=24), using("SGD", 0.01)),
        "vanishing",
        "dense.*",
        says=f"{INITIALISER}|residual|skip connection|normali",
    ),
    faulty(
        "tiny_conv_weights",
        Fit(m.convolutional(5, init=m.normal(0.005)), sgd, steps=100),
        "vanishing not_learning",
        says=INITIALISER,
    ),
    faulty(
        "large_conv_weights",
        Fit(m.convolutional(6, init=m.normal(1)), adam, steps=100),
        TOO_LARGE,
        says=INITIALISER,
        begins=AT_ONCE,
    ),
    faulty(
        "large_weights_sgd",
        Fit(m.dense(6, "elu", init=m.normal(2)), sgd, steps=50),
        TOO_LARGE,
        says=INITIALISER,
        begins=AT_ONCE,
    ),
    faulty(
        "chaotic_rnn",
        Fit(m.recurrent("SimpleRNN", depth=3, gain=12), adam, text, 200),
        TOO_LARGE,
        says=INITIALISER,
    ),
    faulty(
        "momentum_diverges",
        Fit(m.dense(2, "linear"), using("SGD", 0.01, momentum=0.9), diabetes, 60),
        TOO_FAST + " data_scale",
        says=f"{LOWER_RATE}|target",
        begins=AT_ONCE,
    ),
    faulty(
        "conv_rate_8",
        Fit(m.convolutional(), using("SGD", 8.0, momentum=0.9), steps=100),
        TOO_FAST,
        begins=AT_ONCE,
        says=LOWER_RATE,
    ),
    faulty(
        "rmsprop_rate",
        Fit(m.dense(4, "tanh"), using("RMSprop", 0.3)),
        TOO_FAST,
        begins=AT_ONCE,
        says=LOWER_RATE,
    ),
    faulty(
        "lstm_rate",
        Fit(m.recurrent("LSTM"), using("Adam", 2.0), text, 200),
        TOO_FAST,
        begins=AT_ONCE,
        says=LOWER_RATE,
    ),
    faulty(
        "warm_up_too_far",
        Fit(m.dense(3), using("SGD", i.warm_up(4.0, 400, 100), momentum=0.9)),
        TOO_FAST + " spike loss_spike",
        begins=range(10, 400),
        says=LOWER_RATE,
    ),
    faulty(
        "adadelta_default",
        Fit(m.convolutional(), using("Adadelta", 1e-4), steps=150),
        "update_ratio",
        says=RAISE_RATE,
    ),
    faulty(
        "attention_rate_tiny",
        Fit(m.attention(), using("AdamW", 1e-8), text, 100),
        "update_ratio",
        says=RAISE_RATE,
    ),
    faulty(
        "dead_conv",
        Fit(m.convolutional(3, bias=-3), nesterov, steps=100),
        "dead_units dead",
        begins=at(0),
        layer="conv2|activation_2",
    ),
    faulty(
        "dead_output_relu",
        Fit(
            m.dense(),
            adam,
            diabetes,
            100,
            head={"activation": "relu", "bias_initializer": initializers.Constant(-10)},
        ),
        "dead_units dead loss_mismatch",
        begins=at(0),
        layer="head",
        says="relu",
    ),
    faulty(
        "blank_inputs",
        Fit(m.dense(1, "tanh"), adam, i.bad_inputs(digits, slice(None), 0), 100),
        "data_scale dead",
        begins=at(0),
        says="input",
    ),
    faulty(
        "stop_gradient",
        Fit(m.through(m.recurrent("GRU"), ops.stop_gradient), adam, steps=50),
        "no_gradient",
        "rnn0/.*",
        symptom=stays_finite,
        says="stop.?gradient|lambda",
    ),
    faulty(
        "root_after_conv",
        Fit(m.through(m.convolutional(), m.root), adam, steps=30),
        "non_finite",
        begins=at(0),
        layer="lambda",
        says="sqrt|root",
    ),
    faulty(
        "infinite_target",
        Fit(m.dense(), adam, i.bad_targets(diabetes, slice(200, 201), inf), 100, 8, False),
        "non_finite",
        begins=at(25),
        says="target|label",
    ),
    faulty(
        "nan_input_lstm",
        Fit(
            m.recurrent("LSTM"),
            using("Adam", clipnorm=5.0),
            i.bad_inputs(digits, slice(1500, 1501), nan),
            100,
            shuffle=False,
        ),
        "non_finite",
        begins=at(46),
        says="input|feature",
    ),
    faulty(
        "unscaled_rows",
        Fit(
            m.convolutional(), nesterov, i.bad_inputs(digits, slice(1440, 1444), 100), 200, 8, False
        ),
        "spike loss_spike data_scale",
        begins=at(180),
        symptom=jolts,
        says="batch|input|data",
    ),
    faulty(
        "outlier_feature",
        Fit(
            m.dense(1),
            adam,
            i.bad_inputs(partial(diabetes, 0.01), slice(400, 401), 80),
            160,
            8,
            False,
        ),
        "spike loss_spike data_scale",
        begins=at(50),
        symptom=jolts,
        says="batch|input|data",
    ),
    faulty(
        "tight_own_clip",
        Fit(m.recurrent("GRU"), using("SGD", 0.1, clipnorm=1e-3), steps=150),
        "always_clipped",
    ),
    faulty(
        "tight_value_clip", Fit(m.dense(), sgd, chain=[gw.ValueClip(-1e-5, 1e-5)]), "always_clipped"
    ),
    faulty(
        "nadam_and_scale",
        Fit(m.convolutional(), nadam, steps=50, chain=[gw.ScaleGradient(("head/.*", 10))]),
        "scale_cancelled",
        "head/.*",
        symptom=stays_finite,
    ),
    faulty(
        "rows_in_wrong_order",
        Fit(m.dense(), sgd, steps=50, chain=[gw.ScaleGradient([(".*", 0.5), ("head/.*", 2)])]),
        "shadowed_pattern",
        "head/.*",
        symptom=stays_finite,
    ),
    faulty(
        "float16_inputs",
        Fit(m.dense(3), sgd, i.bad_inputs(digits, slice(None), 6e4), 100, policy="mixed_float16"),
        "data_scale non_finite",
        says="input|feature",
    ),
]

FAULTY += twins.faulty
HEALTHY += twins.healthy
