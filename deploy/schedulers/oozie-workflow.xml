<?xml version="1.0"?>
<!--
  Runs nightly.sh on an edge node that has sparkdl-sync. Set edge (USER@HOST), script (its path there), source, label and
  folder in job.properties, and let the coordinator give date. A retry resumes the night. Oozie cannot tell one exit code
  from another here, so it also retries a real failure, which then fails again at once.
-->
<workflow-app xmlns="uri:oozie:workflow:1.0" name="sparkdl-sync-nightly">
  <start to="night"/>
  <action name="night" retry-max="3" retry-interval="5">
    <ssh xmlns="uri:oozie:ssh-action:0.2">
      <host>${edge}</host>
      <command>env</command>
      <arg>SOURCE=${source}</arg>
      <arg>LABEL=${label}</arg>
      <arg>FOLDER=${folder}</arg>
      <arg>SUBMIT=submit --deploy-mode cluster --queue training</arg>
      <arg>${script}</arg>
      <arg>${date}</arg>
    </ssh>
    <ok to="end"/>
    <error to="failed"/>
  </action>
  <kill name="failed">
    <message>The night failed. See: sparkdl-sync status ${folder}/runs/${date}</message>
  </kill>
  <end name="end"/>
</workflow-app>
