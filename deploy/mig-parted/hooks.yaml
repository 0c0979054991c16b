# For `nvidia-mig-parted apply --hooks-file`. If you have a hooks file, add these entries to it.
# A change of MIG mode needs GPUs that nothing holds. The engine follows a new layout by itself.
version: v1
hooks:
  pre-apply-mode:
    # The mark says that the detach is ours to undo. An engine that is not running (235) holds nothing.
    - command: /bin/sh
      args:
        - -c
        - |
          set -- --host "${ENGINE:-localhost}"
          dcgmi=${DCGMI:-/opt/hostengine/bin/dcgmi_py}
          "$dcgmi" discovery "$@" -l | grep -q "the driver is detached" && exit 0
          "$dcgmi" set "$@" --detach-driver && exec touch "${MARK:-/run/hostengine-mig-detached}"
          [ $? -eq 235 ]
  apply-exit:
    # It also runs after a failure.
    - command: /bin/sh
      args:
        - -c
        - |
          mark=${MARK:-/run/hostengine-mig-detached}
          [ -e "$mark" ] || exit 0
          "${DCGMI:-/opt/hostengine/bin/dcgmi_py}" set --host "${ENGINE:-localhost}" --attach-driver && rm "$mark"
