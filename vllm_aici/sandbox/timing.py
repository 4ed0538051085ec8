"""Every fixed time that the sandbox and the host go by. The operator's limits are in `config`."""

# The engine's thread.

# With nothing to compute, the engine waits this long for controllers. A new request waits as long.
IDLE_WAIT_S = 0.005
# Reading a guest's messages holds up every other request. So a guest whose messages have cost more
# than this for one answer is not read for `REST_PER_COST` times as long, which leaves it a tenth.
READING_ALLOWANCE_S = 0.002
REST_PER_COST = 9
# A clock would cost as much as a small message does, so each is charged these estimates. They
# include what `core` goes on to do with it.
MESSAGE_COST_S = 10e-6
BYTE_COST_S = 2e-9
# Looking for a stuck worker takes two system calls for each, which is too much for every poll.
STUCK_CHECK_S = 0.05

# Shared workers. All but the last are CPU time.

# A run may take this much for each reply, which is less than a forward pass, and this much more in
# all, which covers compiling a large grammar. Beyond that it would slow its neighbours, and leaves.
TURN_ALLOWANCE_S = 0.005
MAX_DEBT_S = 0.25
# A turn cannot be interrupted, so after this long the host kills the worker. It is above
# `MAX_DEBT_S`, so that a run that is only slow leaves by itself.
MAX_TURN_S = 0.4
# A worker gets a new standby after this much work, which bounds what its loss makes us replay. A
# copy costs a few milliseconds, so this keeps copying to a small share of the worker's time.
MAX_REPLAY_S = 0.25
# A worker reports its finished turns this often, so that the host handles them during the rest.
REPORT_S = 0.001
# New runs and replays get this long at a time. Then the runs that the model waits for go first.
STARTING_SLICE_S = 0.003
# A replay gives no answers, so it shows this often that it goes on. That is well within
# `step_cpu_ms`, and rare enough that a guest loses little by waiting for the host to notice.
MAX_SILENCE_S = 0.1

# Limits.

# A guest checks its own limits after this much CPU time.
ALARM_PERIOD_S = 0.005
# The kernel counts that in ticks, and between two a guest can use up its memory reserve. So near
# its memory limit it also checks this often by the wall clock, whose timers are exact.
NEAR_LIMIT_PERIOD_S = 0.001
# The host lets a guest pass a limit by this much, so that its own alarm can format a traceback.
TRACEBACK_GRACE_S = 0.05
# Taking memory costs a guest CPU time, so the host measures it again only after so much of that.
# Its growth is a counter and cheap to read. Its exact share takes a walk of its page tables.
CPU_BETWEEN_GROWTHS_S = 0.005
CPU_BETWEEN_CORRECTIONS_S = 0.2

# Processes.

# The zygote imports every runtime and loads the tokenizer, perhaps from a cold network disk.
ZYGOTE_START_S = 300
# A run gives up on its process after this long. That covers starting a zygote from a warm disk.
BIRTH_S = 120
# A zygote that dies as it starts is not started again at once, or it would fill the log.
ZYGOTE_RESTART_S = 1.0
# We look this often for processes that a signal has suspended, and kill those that we find twice
# in a row. A profiler suspends them too, but for much less.
SUSPENSION_CHECK_S = 1.0
# A fork's first act is to say hello. One that has not after this long is hiding from the limits.
HELLO_S = 5.0
# A dying process closes its socket just before it ends. One that lives this much longer has hung up
# by itself. Killing it at once would hide which it was.
HANG_UP_S = 1.0
# A killed process is gone within milliseconds, and its run waits for the cause.
REAP_INTERVAL_S = 0.005
# At shutdown we wait this long for killed processes, since one can be stuck in the kernel.
CLOSE_S = 10.0
