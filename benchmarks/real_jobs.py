"""Jobs for real_work.py."""

import time

import numpy

import paceq

HOST = paceq.Limit("host", concurrency=4, key=lambda item: item["host"])
SHARED = paceq.Limit("shared", concurrency=8)
VECTOR = numpy.random.default_rng(0).random(1536, numpy.float32)


@paceq.job
def as_array(_) -> numpy.ndarray:
    return VECTOR


@paceq.job
def as_list(_) -> list[float]:
    return VECTOR.tolist()


@paceq.job
def nap(seconds):
    time.sleep(seconds)


@paceq.job(limits=[HOST])
def fetch(item):
    time.sleep(item["seconds"])


@paceq.job
def large_value(seconds):
    time.sleep(seconds)
    return "v" * 5_000_000


@paceq.job(max_retries=0)
def invert(number):
    return 1 / number


@paceq.job(limits=[SHARED])
def shared(item):
    return item
