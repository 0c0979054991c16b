# For `nvidia-mig-parted apply --hooks-file`. If you have a hooks file, add these entries to it.
# A change of MIG mode needs GPUs that nothing holds. The engine follows a new layout by itself.
version: v1
hooks:
  pre-apply-mode:
    # The mark says that the detach is ours to undo, even if it fails. An engine that is down (235) holds nothing.
    - command: /bin/sh
      envs: &settings
        PATH: /usr/bin:/bin
        DCGMI: /opt/hostengine/bin/dcgmi_py
        ENGINE: localhost
        MARK: /run/hostengine-mig-detached
      args:
        - -c
        - |
          "$DCGMI" discovery --host "$ENGINE" -l | grep -q "the driver is detached" && exit 0
          touch "$MARK" && "$DCGMI" set --host "$ENGINE" --detach-driver && exit 0
          [ $? -eq 235 ] && rm "$MARK"
  apply-exit:
    # It also runs after a failure.
    - command: /bin/sh
      envs: *settings
      args:
        - -c
        - |
          [ -e "$MARK" ] || exit 0
          "$DCGMI" set --host "$ENGINE" --attach-driver && rm "$MARK"
