<?xml version="1.0"?>
<!-- For each NodeManager with GPUs. Merge it into your own. -->
<configuration>
  <!-- Find the GPUs with nvidia-smi, and offer them as yarn.io/gpu. -->
  <property>
    <name>yarn.nodemanager.resource-plugins</name>
    <value>yarn.io/gpu</value>
  </property>
  <property>
    <name>yarn.nodemanager.resource-plugins.gpu.allowed-gpu-devices</name>
    <value>auto</value>
  </property>

  <!-- Isolation: a container sees only its own GPUs. It needs container-executor.cfg too. -->
  <property>
    <name>yarn.nodemanager.container-executor.class</name>
    <value>org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.group</name>
    <value>hadoop</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.cgroups.mount</name>
    <value>false</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.cgroups.mount-path</name>
    <value>/sys/fs/cgroup</value>
  </property>
  <property>
    <name>yarn.nodemanager.linux-container-executor.cgroups.hierarchy</name>
    <value>/yarn</value>
  </property>

  <!-- CUDA reserves far more address space than it uses. -->
  <property>
    <name>yarn.nodemanager.vmem-check-enabled</name>
    <value>false</value>
  </property>

  <!-- The ResourceManager needs these two. YARN's defaults, 4 cores and 8 GB, are too few to feed a GPU. -->
  <property>
    <name>yarn.scheduler.maximum-allocation-vcores</name>
    <value>96</value>
  </property>
  <property>
    <name>yarn.scheduler.maximum-allocation-mb</name>
    <value>131072</value>
  </property>

  <!-- Room to keep a few packed environments between jobs. -->
  <property>
    <name>yarn.nodemanager.localizer.cache.target-size-mb</name>
    <value>30720</value>
  </property>
</configuration>
