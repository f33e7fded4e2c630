<?xml version="1.0" encoding="UTF-8"?>
<!-- Names the jars of Hedwig's client and hub, and of its ZooKeeper and bookie. Nothing is built from it. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>owlpost</groupId>
  <artifactId>hedwig-jars</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.bookkeeper</groupId>
      <artifactId>hedwig-server</artifactId>
      <version>4.3.2</version>
    </dependency>
  </dependencies>
</project>
