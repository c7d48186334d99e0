#!/usr/bin/env bash
# Prints the compute capabilities of this machine's NVIDIA cards as CUDAARCHS takes them, or nothing.
caps=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || exit 0
tr -d . <<<"$caps" | sort -u | paste -sd ';'
