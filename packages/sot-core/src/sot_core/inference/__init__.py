"""A stand-in for the predictors of ``paddle.inference``."""

from sot_core.inference.predictors import PredictorPool, create_predictor, redirect_predictors

__all__ = ["PredictorPool", "create_predictor", "redirect_predictors"]
