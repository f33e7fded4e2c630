<?xml version="1.0" encoding="UTF-8"?>
<!-- Names the jars that StockClientCheck.java runs on. Nothing is built from it. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>owlpost</groupId>
  <artifactId>hedwig-client-jars</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.bookkeeper</groupId>
      <artifactId>hedwig-client</artifactId>
      <version>4.3.2</version>
    </dependency>
  </dependencies>
</project>
