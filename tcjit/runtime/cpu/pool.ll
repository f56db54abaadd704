; A pool of threads that share out a kernel's blocks. It is native code, because waking a Python thread takes longer
; than many kernels run. One job runs at a time. Its shares are claimed by counting `unclaimed` down, and the job's
; other fields are read only after a claim, when they cannot change.

%Opaque = type [16 x i64]  ; room for any system's mutex or condition
; 0 the caller's turn, 1 and 2 the mutex and condition of sleeping, 3 kernel, 4 arguments, 5 blocks, 6 shares,
; 7 unclaimed, 8 unfinished
%Pool = type { %Opaque, %Opaque, %Opaque, ptr, ptr, i64, i64, i64, i64 }

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare ptr @calloc(i64, i64)

define ptr @create() {
  %end = getelementptr %Pool, ptr null, i32 1
  %bytes = ptrtoint ptr %end to i64
  %pool = call ptr @calloc(i64 1, i64 %bytes)
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 2
  call i32 @pthread_mutex_init(ptr %pool, ptr null)
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret ptr %pool
}

; Runs shares until none is unclaimed, and says whether it ran any.
define internal i1 @work(ptr %pool) {
entry:
  %kernel.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %blocks.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %shares.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %unclaimed.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %unfinished.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  br label %look
look:
  %has_worked = phi i1 [ false, %entry ], [ %has_worked, %claim ], [ true, %compute ]
  %unclaimed = load atomic i64, ptr %unclaimed.at monotonic, align 8
  %is_empty = icmp eq i64 %unclaimed, 0
  br i1 %is_empty, label %done, label %claim
claim:
  %fewer = sub i64 %unclaimed, 1
  %outcome = cmpxchg ptr %unclaimed.at, i64 %unclaimed, i64 %fewer acquire monotonic
  %is_mine = extractvalue { i64, i1 } %outcome, 1
  br i1 %is_mine, label %compute, label %look
compute:
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %blocks = load i64, ptr %blocks.at
  %shares = load i64, ptr %shares.at
  %share = sub i64 %shares, %unclaimed
  %first.scaled = mul i64 %blocks, %share
  %stop.scaled = add i64 %first.scaled, %blocks
  %first = udiv i64 %first.scaled, %shares
  %stop = udiv i64 %stop.scaled, %shares
  call void %kernel(ptr %arguments, i64 %first, i64 %stop)
  atomicrmw sub ptr %unfinished.at, i64 1 release
  br label %look
done:
  ret i1 %has_worked
}

; A worker's whole life. It looks for a job `patience` times before it sleeps, since one launch often follows another.
define void @serve(ptr %pool, i64 %patience) {
entry:
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %unclaimed.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  br label %look
look:
  %tries = phi i64 [ 0, %entry ], [ 0, %look ], [ %more_tries, %idle ], [ 0, %awake ]
  %has_worked = call i1 @work(ptr %pool)
  br i1 %has_worked, label %look, label %idle
idle:
  call i32 @sched_yield()
  %more_tries = add i64 %tries, 1
  %is_patient = icmp ult i64 %more_tries, %patience
  br i1 %is_patient, label %look, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  %unclaimed = load atomic i64, ptr %unclaimed.at monotonic, align 8
  %is_empty = icmp eq i64 %unclaimed, 0
  br i1 %is_empty, label %sleep, label %awake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %awake
awake:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
}

; The caller works too, so the job is done even if no helper comes. It wakes `helpers` of them, at least one.
define void @run(ptr %pool, ptr %kernel, ptr %arguments, i64 %blocks, i64 %shares, i64 %helpers) {
entry:
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %kernel.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %blocks.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %shares.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %unclaimed.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %unfinished.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  call i32 @pthread_mutex_lock(ptr %pool)
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %blocks, ptr %blocks.at
  store i64 %shares, ptr %shares.at
  store atomic i64 %shares, ptr %unfinished.at monotonic, align 8
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 %shares, ptr %unclaimed.at release, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %wake
wake:
  %woken = phi i64 [ 1, %entry ], [ %more_woken, %wake ]
  call i32 @pthread_cond_signal(ptr %condition)
  %more_woken = add i64 %woken, 1
  %is_enough = icmp uge i64 %woken, %helpers
  br i1 %is_enough, label %join_in, label %wake
join_in:
  call i1 @work(ptr %pool)
  br label %check
check:
  %unfinished = load atomic i64, ptr %unfinished.at acquire, align 8
  %is_finished = icmp eq i64 %unfinished, 0
  br i1 %is_finished, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %check
done:
  call i32 @pthread_mutex_unlock(ptr %pool)
  ret void
}
